"""The TensorFlow back end; see `protocol.Backend`."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from talweg.backend.protocol import (
    KERAS_LOSS_SCALER_CURE,
    Function,
    FusedJob,
    IdsAndValues,
    Runner,
    Tensor,
    Variable,
)

absolute = tf.abs
copy = tf.identity
cos = tf.cos
exp = tf.exp
expm1 = tf.math.expm1
floor = tf.floor
isfinite = tf.math.is_finite
log1p = tf.math.log1p
sign = tf.sign
sqrt = tf.sqrt
tanh = tf.tanh
argsort = tf.argsort
einsum = tf.einsum
eigh = tf.linalg.eigh
qr = tf.linalg.qr
zeros_like = tf.zeros_like
reshape = tf.reshape
maximum = tf.maximum
minimum = tf.minimum
where = tf.where

_WORTH_COMPILING = 2**16  # elements in one tensor

DENSE_GRADIENT_CURE = "Use the table for lookups only (no regularizer, no tied weights)."


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, float):
        return tf.constant(value, dtype)
    converted = tf.convert_to_tensor(value)
    return converted if dtype is None else tf.cast(converted, dtype)


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return tf.cast(value, other.dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return tf.bitcast(x, dtype)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return tf.gather(x, indices, axis=axis)


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, left, right = tf.linalg.svd(matrix)
    return left, values, right


def choose(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return tf.cond(condition, then, otherwise)


def lerp(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share


def blend(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return tf.where(share < 1, lerp(start, end, share), end)


def all_finite(x: Tensor) -> Tensor:
    return tf.reduce_all(tf.math.is_finite(x))


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    return tf.reduce_sum(x, axes, keepdims=keepdims)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return tf.expand_dims(x, axis)


def nonzero_rows(x: Tensor) -> Tensor:
    return tf.reduce_any(tf.cast(x, tf.bool), axis=list(range(1, len(x.shape))))


def concrete(x: Any) -> np.ndarray[Any, Any] | None:
    value = tf.get_static_value(x)
    return None if value is None else np.asarray(value)


def _resource(variable: Variable) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _local(variable: Variable) -> Any:
    """This replica's copy. A gather from a mirrored variable itself would read it whole."""
    resource = _resource(variable)
    if not isinstance(resource, tf.distribute.DistributedValues):
        return resource
    copies = resource.distribute_strategy.experimental_local_results(resource)
    if tf.distribute.in_cross_replica_context() or not tf.distribute.has_strategy():
        return copies[0]
    return next((copy for copy in copies if copy.handle is resource.handle), resource)


def host_bytes(x: Tensor) -> Any:
    return np.asarray(x).ravel().view("uint8")


def has_value(variable: Variable) -> bool:
    return not tf.executing_eagerly() or bool(_resource(variable).is_initialized())


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(_resource(variable))


def write(variable: Variable, value: Tensor) -> None:
    resource = _resource(variable)
    resource.assign(tf.cast(value, resource.dtype), read_value=False)


def is_dense_like(gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.shape == shape and gradient.dtype == dtype


def has_static_shapes() -> bool:
    return _tracing_for_xla()


def can_fuse_now() -> bool:
    return not (_tracing_for_xla() or tf.distribute.has_strategy())


def fuse(job: FusedJob) -> Runner | None:
    # For a small tensor, XLA's launch costs more than the graph's own operations.
    least = {True: 0, "auto": _WORTH_COMPILING}.get(job.jit_compile, math.inf)
    is_large = [math.prod(variables[0].shape) >= least for variables in job.targets]
    if not any(is_large):
        return None

    def update(inputs: Sequence[Tensor], scalars: Sequence[Tensor], large: bool) -> None:
        for place, variables in enumerate(job.targets):
            if is_large[place] == large:
                given = inputs[place] if inputs else read(job.sources[place])
                values = job.function(given, list(map(read, variables)), list(scalars))
                for variable, value in zip(variables, values, strict=True):
                    write(variable, value)

    compiled = tf.function(
        lambda inputs, scalars: update(inputs, scalars, True), jit_compile=True, autograph=False
    )

    def run(inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        compiled(
            [x if large else None for x, large in zip(inputs, is_large, strict=False)], scalars
        )
        update(inputs, scalars, False)

    return run


def sparse_parts(gradient: Any) -> IdsAndValues | None:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient.indices, gradient.values
    return None


def scaled(gradient: Any, factor: Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    wide = gradient if gradient.dtype == tf.float64 else tf.cast(gradient, tf.float32)
    return tf.cast(wide * tf.cast(factor, wide.dtype), gradient.dtype)


def traced_parts(gradient: Tensor) -> IdsAndValues | None:
    return None


def _tracing_for_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def merge_rows(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    if ids.dtype not in (tf.int32, tf.int64):
        ids = tf.cast(ids, tf.int64)
    if _tracing_for_xla():
        return _merge_by_sorting(ids, values, row_count)
    distinct, position = tf.unique(ids)
    sums = tf.math.unsorted_segment_sum(values, position, tf.size(distinct))
    kept = tf.where(nonzero_rows(sums) & (distinct >= 0) & (distinct < row_count))[:, 0]
    return tf.gather(distinct, kept), tf.gather(sums, kept)


def _merge_by_sorting(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    """Static shapes only: under XLA, `tf.unique` alone takes as long as the rest of a step."""
    size = tf.size(ids)
    in_range = (ids >= 0) & (ids < row_count)
    ids = tf.cast(tf.where(in_range, ids, row_count), tf.int32)
    ordered = tf.sort(ids)
    # Equal ids all land on their first place in the order, and leave the other places zero.
    position = tf.where(in_range, _first_place(ordered, ids), size)
    sums = tf.math.unsorted_segment_sum(values, position, size)
    return tf.where(nonzero_rows(sums), ordered, row_count), sums


def _first_place(ordered: Tensor, ids: Tensor) -> Tensor:
    """Binary search: XLA's `tf.searchsorted` compares all pairs."""
    size = tf.size(ids)

    def narrow(place: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        half = span // 2
        is_beyond = tf.gather(ordered, place + half - 1) < ids
        return tf.where(is_beyond, place + half, place), span - half

    return tf.while_loop(lambda _, span: span > 1, narrow, (tf.zeros_like(ids), size))[0]


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    if _tracing_for_xla():
        return None
    ids = tf.where(nonzero_rows(gradient))[:, 0]
    return ids, tf.gather(gradient, ids)


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    return tf.math.unsorted_segment_sum(values, ids, row_count)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return tf.gather(_local(variable), ids)


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    resource = _resource(variable)
    resource.scatter_update(tf.IndexedSlices(tf.cast(values, resource.dtype), ids))


def lookup(table: Variable, ids: Tensor) -> Tensor:
    if isinstance(ids, tf.SparseTensor):
        return keras.ops.take(table, ids, axis=0)
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(lookup(table, ids.flat_values))
    ids = tf.convert_to_tensor(ids)
    # Gathering from the variable itself: reading it as a tensor first would copy it.
    return tf.gather(_local(table), tf.where(ids < 0, ids + table.shape[0], ids))


def expect_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: the gradient of a gather is always `tf.IndexedSlices`."""


def table_sized_work(table: Variable) -> str | None:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        for operation in graph.get_operations():
            if _copies(operation, table) and not _tracing_for_xla():
                return "its layer copies it for each lookup. Use `talweg.layers.SparseEmbedding`."
            if (
                operation.type == "TensorScatterUpdate"
                and operation.inputs[2].op.type == "IsFinite"
            ):
                return KERAS_LOSS_SCALER_CURE
        graph = getattr(graph, "outer_graph", None)
    return None


def _copies(operation: Any, table: Variable) -> bool:
    return operation.type == "GatherV2" and bool(operation.inputs[0].shape == table.shape)


def run_if(condition: Tensor, action: Callable[[], None], variables: Sequence[Variable]) -> None:
    if not _tracing_for_xla():
        tf.cond(condition, action, lambda: None)
        return

    def run_once(_: Tensor) -> list[Tensor]:
        action()
        return [tf.constant(False)]

    # A loop of zero or one turns: XLA updates a loop's state in place, but copies a `cond`'s.
    tf.while_loop(lambda pending: pending, run_once, [condition])


def after(tensors: Sequence[Tensor], value: Tensor) -> Tensor:
    if not _tracing_for_xla():
        return value
    # A real dependency, which XLA cannot optimize away: no sign is ever 2.
    probes = [tf.reduce_sum(x[(slice(1),) * len(x.shape)]) for x in map(tensor, tensors)]
    never = tf.reduce_any([tf.sign(probe) == 2 for probe in probes])
    return tf.where(never, tf.zeros_like(value), value)


def exchange_if(condition: Tensor, pairs: Iterable[tuple[Variable, Variable]]) -> None:
    pairs = list(pairs)

    def exchange() -> None:
        for first, second in pairs:
            held = copy(read(first))
            write(first, read(second))
            write(second, held)

    run_if(condition, exchange, [])


def summed_replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def share_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: `across_replicas` joins their rows."""


def is_chief(model: Any) -> bool:
    return bool(model.distribute_strategy.extended.should_checkpoint)


def wait_for_workers(model: Any) -> None:
    strategy = getattr(model, "distribute_strategy", None)
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), axis=None).numpy()


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        action(gradients)
        return

    def run_once(strategy: Any, per_replica: list[Any]) -> None:
        action([_summed(strategy, gradient) for gradient in per_replica])

    parts = [tuple(g) if isinstance(g, tuple) else sparse_parts(g) or g for g in gradients]
    tf.distribute.get_replica_context().merge_call(run_once, args=(parts,))


def _summed(strategy: Any, gradient: Any) -> Any:
    if not isinstance(gradient, tuple):
        return strategy.reduce("SUM", gradient, axis=None)
    # Between workers, `reduce` would make rows dense.
    ids, values = (strategy.gather(part, axis=0) for part in gradient)
    return tf.IndexedSlices(values, ids)


def in_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    if not tf.distribute.has_strategy():
        action(gradients)
        return

    def in_one_replica() -> None:
        # One replica gets it all, so that clipping before the sum sees the whole gradient.
        is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        action([scaled(gradient, is_first) for gradient in gradients])

    tf.distribute.get_strategy().extended.call_for_each_replica(in_one_replica)


def can_raise() -> bool:
    return not _tracing_for_xla()  # XLA drops assertions


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if tf.executing_eagerly():
        if condition:
            raise error
    elif can_raise():
        tf.debugging.Assert(~condition, [str(error)])


def as_update(function: Function) -> Function:
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    return nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    scope: AbstractContextManager[Any] = tf.init_scope()
    return scope
