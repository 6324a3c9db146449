"""Training under `tf.distribute`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from talweg.backend.protocol import (
    Variable,
)
from talweg.backend.tensorflow.rows import scaled, sparse_parts


def summed_replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def share_copies(weight: Variable, copies: Sequence[Variable]) -> None:
    """Nothing to do: a weight has one value from the start."""


def share_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: `across_replicas` joins their rows."""


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        _once_computed(action, gradients)
        return

    def run_once(strategy: Any, per_replica: list[Any]) -> None:
        _once_computed(action, [_summed(strategy, gradient) for gradient in per_replica])

    slices = [tf.IndexedSlices(g[1], g[0]) if isinstance(g, tuple) else g for g in gradients]
    parts = [(g.indices, g.values, g.dense_shape) if sparse_parts(g) else g for g in slices]
    tf.distribute.get_replica_context().merge_call(run_once, args=(parts,))


def _once_computed(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    """In a graph, a write that needs no gradient, such as the clock's, would not wait for one.

    It would then happen also in a step that fails. Before Keras 3.16, every epoch on data of
    unknown length ends in such a step.
    """
    if tf.executing_eagerly():
        action(gradients)
        return
    tensors = [
        x for x in tf.nest.flatten(gradients, expand_composites=True) if tf.is_symbolic_tensor(x)
    ]
    with tf.control_dependencies([tf.group(tensors)]):
        action(gradients)


def _summed(strategy: Any, gradient: Any) -> Any:
    if not isinstance(gradient, tuple):
        return strategy.reduce("SUM", gradient, axis=None)
    # Between workers, `reduce` would make rows dense.
    ids, values = (strategy.gather(part, axis=0) for part in gradient[:2])
    shape = None if gradient[2] is None else strategy.experimental_local_results(gradient[2])[0]
    return tf.IndexedSlices(values, ids, shape)


def in_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    if not tf.distribute.has_strategy():
        action(gradients)
        return

    def in_one_replica() -> None:
        # One replica gets it all, so that clipping before the sum sees the whole gradient.
        is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        action([scaled(gradient, is_first) for gradient in gradients])

    tf.distribute.get_strategy().extended.call_for_each_replica(in_one_replica)
