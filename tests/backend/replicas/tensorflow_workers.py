"""One of two `MultiWorkerMirroredStrategy` processes."""

import json
import os

import numpy as np
import tensorflow as tf

rank, ports = int(os.environ["RANK"]), os.environ["PORTS"].split()
cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": cluster, "task": {"type": "worker", "index": rank}}
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()

import talweg  # noqa: E402 (the strategy comes first)
from support import replicas  # noqa: E402
from support.arrays import assert_identical  # noqa: E402

x, y = (z.reshape(-1, 2, replicas.BATCH // 2, z.shape[1])[:, rank] for z in replicas.spread_data())
for name in ("lazy", "nested", "partition"):
    with strategy.scope():
        model, resumed = replicas.new_model(name), replicas.new_model(name)
        model.compute_loss(x[0], y[0], model(x[0]))  # builds the loss
        model.optimizer.build(model.trainable_variables)
    # Keras's `fit` fails under this strategy, with any optimizer.
    step = tf.function(lambda batch, model=model: strategy.run(model.train_step, (batch,)))
    for batch in zip(x, y, strict=True):
        step(batch)
    np.savez(f"{name}{rank}", *replicas.outcome(model))
    saver = talweg.checkpoints.ModelSaver(f"store-{name}")
    assert (saver.save_latest(model, 6) is None) == bool(rank)
    assert saver.resume(resumed) == 6
    assert_identical(replicas.outcome(resumed), replicas.outcome(model))
strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), axis=None)  # end together
