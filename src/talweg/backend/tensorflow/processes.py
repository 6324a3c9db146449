"""The workers of `MultiWorkerMirroredStrategy`, which mirror all variables; see `Processes`."""

from typing import Any

import tensorflow as tf

from talweg.backend import lone_process

have_own_variables = False
place = lone_process.place
exchange = lone_process.exchange
batch_share = lone_process.batch_share
copy_from_chief = lone_process.copy_from_chief
is_spread = lone_process.is_spread
shards = lone_process.shards
writing_own_shards = lone_process.writing_own_shards
laid_out = lone_process.laid_out


def is_chief(model: Any) -> bool:
    return bool(model.distribute_strategy.extended.should_checkpoint)


def count(model: Any) -> int:
    strategy = model.distribute_strategy
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return int(strategy.num_replicas_in_sync // len(strategy.extended.worker_devices))


def wait_for_all(model: Any) -> None:
    strategy = getattr(model, "distribute_strategy", None)
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), axis=None).numpy()


def why_no_shared_run(model: Any) -> str | None:
    return (
        "on TensorFlow it runs in one process. With several, use it as a plain callback, after "
        "`resume`"
    )
