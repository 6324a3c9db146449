"""A `tf.data.Dataset` as a `Stream`.

A seeded `shuffle` draws a new order each time that it is started. So a pass is found again by
starting each shuffle as often as the earlier passes did.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from talweg.backend.streams.stream import Batches, Stream

_STATEFUL = (
    "Random",
    "TruncatedNormal",
    "Multinomial",
    "AssignVariable",
    "AssignAdd",
    "Rng",
)
# A pass starts the inputs of these stages once, with its first batch.
_STARTING_AT_ONCE = (
    *("Batch", "PaddedBatch", "ParallelBatch", "Unbatch", "Map", "ParallelMap", "Filter"),
    *("Options", "Prefetch", "Shard", "Shuffle", "Skip", "Take", "Zip"),
    *("FlatMap", "Interleave", "ParallelInterleave"),
)


def is_dataset(source: Any) -> bool:
    return isinstance(source, tf.data.Dataset)


class DatasetStream(Stream):
    is_length_exact, draws_in_caller = True, False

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
        return next(filter(None, map(_why_not_reproducible, _stages(self._dataset))), None)

    def shuffles(self) -> bool:
        return any(map(_shuffles, _stages(self._dataset)))

    def needs_whole_passes(self) -> bool:
        return any(map(_may_move_within_pass, _stages(self._dataset)))

    def for_keras(self, batches: Batches) -> Any:
        signature = self._dataset.element_spec
        return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)


def _stages(dataset: Any) -> Iterator[Any]:
    pending = [dataset]
    while pending:
        yield (stage := pending.pop())
        pending += stage._inputs()


def _shuffles(stage: Any) -> bool:
    return hasattr(stage, "_seed") or _has_inner_shuffle(stage)


def _has_inner_shuffle(stage: Any) -> bool:
    """A function may make a dataset that shuffles, or have captured one."""
    captured = (x for wrapper in stage._functions() for x in wrapper.function.captured_inputs)
    makes_one = any(name.startswith("Shuffle") for name in _operations(stage))
    return makes_one or any(x.dtype == tf.variant for x in captured)


def _may_move_within_pass(stage: Any) -> bool:
    """Whether some state of the pipeline may change after a pass's first batch."""
    if _has_inner_shuffle(stage) or _runs_python(stage):
        return True
    kind = type(stage).__name__.strip("_").removesuffix("Dataset")
    beneath = (each for source in stage._inputs() for each in _stages(source))
    return kind not in _STARTING_AT_ONCE and any(map(_shuffles, beneath))


def _runs_python(stage: Any) -> bool:
    return any("PyFunc" in operation for operation in _operations(stage))


def _why_not_reproducible(stage: Any) -> str | None:
    seeds: list[Any] = [getattr(stage, name, None) for name in ("_seed", "_seed2")]
    if (seeds[0] is not None and not any(map(int, seeds))) or _has_unseeded_inner_shuffle(stage):
        return "it shuffles without a seed. Call `keras.utils.set_random_seed` first"
    if getattr(stage, "_deterministic", None) == "false":
        return "a stage has `deterministic=False`"
    if operation := stateful_operation(stage):
        return (
            f"a function in it has state of its own ({operation}). Use stateless random "
            "operations, or move the augmentation into the model"
        )
    return (
        "it runs Python code. If that is not random, all is well" if _runs_python(stage) else None
    )


def stateful_operation(stage: Any) -> str | None:
    """One in the functions of a dataset's last stage."""
    return next((name for name in _operations(stage) if name.startswith(_STATEFUL)), None)


def _has_unseeded_inner_shuffle(stage: Any) -> bool:
    """Its second seed is then a constant. A real one is worked out, so as to be other than 0."""
    nodes = list(_nodes(stage))
    constants = {node.name for node in nodes if node.op == "Const"}
    seeds = (name for node in nodes if node.op.startswith("Shuffle") for name in node.input)
    return any(name.startswith("seed2") and name.partition(":")[0] in constants for name in seeds)


def _operations(stage: Any) -> Iterator[str]:
    return (node.op for node in _nodes(stage))


def _nodes(stage: Any) -> Iterator[Any]:
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        yield from graph.node
        yield from (node for inner in graph.library.function for node in inner.node_def)


def samples_of(arrays: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(arrays)
