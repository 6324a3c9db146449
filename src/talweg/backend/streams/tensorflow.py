"""A `tf.data.Dataset` as a `streams.Stream`.

A seeded `shuffle` draws a new order for each iterator. So the n-th iterator that a process makes
has the n-th order, and a pass is found again by making as many.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

_STATEFUL = (
    "Random",
    "TruncatedNormal",
    "Multinomial",
    "Shuffle",
    "AssignVariable",
    "AssignAdd",
    "Rng",
)


def is_dataset(source: Any) -> bool:
    return isinstance(source, tf.data.Dataset)


class DatasetStream:
    draws_in_caller = False

    def __init__(self, dataset: Any) -> None:
        self._dataset, cardinality = dataset, int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._dataset)
        return batches

    def why_not_reproducible(self) -> str | None:
        if self._dataset.options().deterministic is False:
            return "its options have `deterministic=False`"
        return next(filter(None, map(_why_not_reproducible, self._stages())), None)

    def shuffles(self) -> bool:
        return any(hasattr(stage, "_seed") for stage in self._stages())

    def _stages(self) -> Iterator[Any]:
        pending = [self._dataset]
        while pending:
            yield (stage := pending.pop())
            pending += stage._inputs()

    def for_keras(self, batches: Callable[[], Iterator[Any]], most: int) -> Any:
        signature = self._dataset.element_spec
        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)
        # Keras would take the first epoch's length for that of all, and that one may be cut short.
        # `assert_cardinality` would refuse a short one.
        return _with_length(dataset, most)


def _with_length(dataset: Any, length: int) -> Any:
    """Also after the two stages that Keras adds for `class_weight`."""

    def keeping_it(method: Any) -> Any:
        return lambda *given, **named: _with_length(method(*given, **named), length)

    dataset.cardinality = lambda: length
    dataset.map, dataset.prefetch = keeping_it(dataset.map), keeping_it(dataset.prefetch)
    return dataset


def _why_not_reproducible(stage: Any) -> str | None:
    seeds: list[Any] = [getattr(stage, name, None) for name in ("_seed", "_seed2")]
    if seeds[0] is not None and not any(map(int, seeds)):
        return "it shuffles without a seed. Call `keras.utils.set_random_seed` first"
    if getattr(stage, "_deterministic", None) == "false":
        return "a stage has `deterministic=False`"
    if operation := stateful_operation(stage):
        return (
            f"a function in it has state of its own ({operation}). Use stateless random "
            "operations, or move the augmentation into the model"
        )
    if any("PyFunc" in operation for operation in _operations(stage)):
        return "it runs Python code. If that is not random, all is well"
    return None


def stateful_operation(stage: Any) -> str | None:
    """One in the functions of a dataset's last stage."""
    return next((name for name in _operations(stage) if name.startswith(_STATEFUL)), None)


def _operations(stage: Any) -> Iterator[str]:
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        yield from (node.op for node in graph.node)
        yield from (node.op for inner in graph.library.function for node in inner.node_def)


def samples_of(arrays: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(arrays)
