"""`keras.distribution` over two CPU devices: data parallel, then with the table sharded by row."""

import re

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 2)

import keras  # noqa: E402 (devices are set up first)
from keras import distribution  # noqa: E402

import talweg  # noqa: E402
from support import keyed, replicas  # noqa: E402
from support.arrays import assert_close  # noqa: E402


def exchanged_sizes(model):
    """The number of elements in the result of each collective of the compiled step."""
    groups = ("trainable_variables", "non_trainable_variables", "metrics_variables")
    trainable, others, metrics = ([v.value for v in getattr(model, group)] for group in groups)
    state = trainable, others, [v.value for v in model.optimizer.variables], metrics
    layout = distribution.distribution().get_data_layout((replicas.BATCH, 1)).backend_layout
    batch = tuple(jax.device_put(x[: replicas.BATCH], layout) for x in replicas.spread_data())
    text = jax.jit(model.train_step).lower(state, batch).compile().as_text()
    results = re.findall(r" = (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return [np.prod([int(size) for size in shape.split(",")]) for shape in shapes]


def check_a_setting_that_changes_within_fit():
    """The step is made anew while `fit` holds the values. Returns the rows on one device."""
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(4, 1, "zeros")(ids))
    optimizer = talweg.optimizers.SGD(1.0, lazy=True, clipvalue=1.0)
    model.compile(optimizer, lambda _, y: 2 * y)
    halve = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(optimizer, "clipvalue", 0.5)
    )
    model.fit(np.array([0, 3, 0, 3]), np.zeros(4), 2, shuffle=False, verbose=0, callbacks=[halve])
    assert model.get_weights()[0].ravel().tolist() == [-1.5, 0, 0, -1.5]
    return model.weights[0].value.addressable_shards[0].data.shape[0]


mesh = distribution.DeviceMesh((1, 2), ["batch", "model"])
by_row = distribution.LayoutMap(mesh)
by_row[".*embeddings"] = ("model", None)
keyed_alone = keyed.after_a_run()
for rank, kind in enumerate(
    [
        distribution.DataParallel(),
        distribution.ModelParallel(layout_map=by_row, batch_dim_name="batch"),
    ]
):
    distribution.set_distribution(kind)
    assert check_a_setting_that_changes_within_fit() == 4 // (1 + rank)
    assert_close(keyed.after_a_run(), keyed_alone)
    for name in ("lazy", "nested", "partition"):
        model = replicas.new_model(name)
        model.fit(*replicas.spread_data(), replicas.BATCH, shuffle=False, verbose=0)
        np.savez(f"{name}{rank}", *replicas.outcome(model))
        assert 0 < max(exchanged_sizes(model)) < 1000, (rank, name, exchanged_sizes(model))
        per_row = [v for v in model.optimizer.variables if tuple(v.shape[:1]) == (replicas.ROWS,)]
        held = {v.value.addressable_shards[0].data.shape[0] for v in per_row}
        assert held == {replicas.ROWS // (1 + rank)}, (name, held)

distribution.set_distribution(distribution.DataParallel())
assert abs(replicas.mean_by_one_step([1, 3, 8, np.nan], 4) - 4) < 1e-5
replicas.check_logged_norms()
