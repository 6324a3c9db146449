"""Row-sparse gradients on TensorFlow."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from talweg.backend.protocol import (
    CAST_WHOLE,
    KERAS_LOSS_SCALER_CURE,
    OTHER_USE,
    IdsAndValues,
    Tensor,
    Variable,
)
from talweg.backend.tensorflow import versions
from talweg.backend.tensorflow.variables import (
    is_on_gpu,
    local_copy,
    resource_of,
    share_reads,
    tracing_for_xla,
)


def nonzero_rows(x: Tensor) -> Tensor:
    return tf.reduce_any(tf.cast(x, tf.bool), axis=list(range(1, len(x.shape))))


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


def merge_rows(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    if ids.dtype not in (tf.int32, tf.int64):
        ids = tf.cast(ids, tf.int64)
    if tracing_for_xla():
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

    def narrow(turn: Tensor, place: Tensor, span: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        half = span // 2
        is_beyond = tf.gather(ordered, place + half - 1) < ids
        return turn + 1, tf.where(is_beyond, place + half, place), span - half

    # Unless XLA can count a loop's turns beforehand, the host waits for a GPU at each.
    turns = tf.reduce_sum(tf.cast(size > tf.constant([2**n for n in range(31)]), tf.int32))
    return tf.while_loop(lambda turn, *_: turn < turns, narrow, (0, tf.zeros_like(ids), size))[1]


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    if tracing_for_xla():
        return None
    ids = tf.where(nonzero_rows(gradient))[:, 0]
    return ids, tf.gather(gradient, ids)


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    return tf.math.unsorted_segment_sum(values, ids, row_count)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    rows = tf.gather(local_copy(variable), ids)
    _let_lookups_share(variable)
    return rows


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    resource = resource_of(variable)
    resource.scatter_update(tf.IndexedSlices(tf.cast(values, resource.dtype), ids))
    _let_lookups_share(variable)


def _let_lookups_share(variable: Variable) -> None:
    if variable.trainable and not tracing_for_xla():
        share_reads(variable)


def lookup(table: Variable, ids: Tensor) -> Tensor:
    if isinstance(ids, tf.SparseTensor):
        return keras.ops.take(table, ids, axis=0)
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(lookup(table, ids.flat_values))
    ids = tf.convert_to_tensor(ids)
    # Gathering from the variable itself: reading it as a tensor first would copy it.
    return tf.gather(local_copy(table), tf.where(ids < 0, ids + table.shape[0], ids))


def expect_rows(tables: Sequence[Variable], loss: Tensor) -> None:
    """Nothing to do: the gradient of a gather is always `tf.IndexedSlices`."""


def is_only_looked_up(variable: Variable, gradient: Tensor) -> bool:
    return False  # its gradient would be sparse


def why_dense(table: Variable, gradient: Tensor, may_have_scaler: bool) -> str:
    return OTHER_USE


def table_sized_work(table: Variable, has_kernel: bool) -> str | None:
    if is_op_determinism_enabled() and is_on_gpu(table) and not tracing_for_xla():
        return (
            "under op determinism, TensorFlow takes a GPU's whole table to the host to write its "
            "rows. Compile with `jit_compile=True`, or leave out `enable_op_determinism()`."
        )
    is_widened = versions.WIDENS_BFLOAT16_ON_CPU and tracing_for_xla()
    if table.dtype == "bfloat16" and is_widened and not is_on_gpu(table):
        return (
            "on CPUs, the XLA of TensorFlow before 2.22 widens a whole bfloat16 table to write one "
            "row. Use `mixed_bfloat16`."
        )
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        if _casts_whole(graph, table):
            return CAST_WHOLE
        for operation in graph.get_operations():
            if (
                operation.type == "TensorScatterUpdate"
                and operation.inputs[2].op.type == "IsFinite"
            ):
                return KERAS_LOSS_SCALER_CURE
        graph = getattr(graph, "outer_graph", None)
    return None


def _casts_whole(graph: Any, table: Variable) -> bool:
    """The gradient stays sparse through a cast. XLA casts only the rows that are looked up."""
    if not graph.building_function or tracing_for_xla():
        return False
    users = list(graph.capture(local_copy(table).handle).consumers())
    while users:
        user = users.pop()
        if user.type == "Cast":
            return True
        if user.type in ("ReadVariableOp", "Identity"):
            users += user.outputs[0].consumers()
    return False
