"""The TensorFlow back end; see `protocol.Backend`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

from talweg.backend import self_placing
from talweg.backend.protocol import (
    FindRenewal,
    Function,
    Tensor,
    Variable,
)
from talweg.backend.tensorflow import fusion, replicas, rows, settings, variables
from talweg.backend.tensorflow import kernels as kernels
from talweg.backend.tensorflow import processes as processes
from talweg.backend.tensorflow.variables import tracing_for_xla

# AutoGraph leaves Keras's code as it is, and should do so with ours. None of it needs rewriting,
# and a user's `tf.function` would get a long warning for each function that has `:=` in it.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("talweg"), *autograph.CONVERSION_RULES)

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
einsum = precise_einsum = tf.einsum  # TensorFloat-32 has only a global switch
eigh = tf.linalg.eigh
qr = tf.linalg.qr
zeros_like = tf.zeros_like
reshape = tf.reshape
stack = tf.stack
maximum = tf.maximum
minimum = tf.minimum
where = tf.where

placed = self_placing.placed
unusual_places = self_placing.unusual_places
on_device_of = self_placing.on_device_of
start_counter = self_placing.start_counter
has_value = variables.has_value
own_memory = variables.own_memory
was_restored = variables.was_restored
read = read_counter = variables.read
write = write_counter = variables.write
integer_rows_dtype = variables.integer_rows_dtype
nonzero_rows = rows.nonzero_rows
sparse_parts = rows.sparse_parts
scaled = rows.scaled
traced_parts = rows.traced_parts
merge_rows = rows.merge_rows
touched_parts = rows.touched_parts
densify = rows.densify
read_rows = rows.read_rows
write_rows = rows.write_rows
lookup = rows.lookup
expect_rows = rows.expect_rows
why_dense = rows.why_dense
is_only_looked_up = rows.is_only_looked_up
table_sized_work = rows.table_sized_work
can_fuse_now = fusion.can_fuse_now
fuse = fusion.fuse
summed_replicas = separate_replicas = replicas.summed_replicas
share_rows = replicas.share_rows
share_copies = replicas.share_copies
across_replicas = replicas.across_replicas
in_replicas = replicas.in_replicas
StandInVariable = variables._IntegersInCheckpoints


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, float):
        return tf.constant(value, dtype)
    converted = tf.convert_to_tensor(value)
    return converted if dtype is None else tf.cast(converted, dtype)


def constant(values: tuple[float, ...], dtype: str) -> Tensor:
    return tensor(np.array(values, dtype), dtype)


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return tf.cast(value, other.dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return tf.bitcast(x, dtype)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return tf.gather(x, indices, axis=axis)


def unstack(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    return list(tf.unstack(x, axis=axis))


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


def join_small(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors


def norm(tensors: Sequence[Tensor], dtype: str, times: float) -> Tensor:
    wide = [tf.cast(x, dtype) if times == 1 else tf.cast(x, dtype) * times for x in tensors]
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(x) for x in wide]))


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return tf.expand_dims(x, axis)


def known_values(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any] | None]:
    return [None if x is None else np.asarray(x) for x in map(tf.get_static_value, arrays)]


def host_bytes(x: Tensor) -> Any:
    return np.asarray(tf.reshape(x, [-1])).view("uint8")  # a bfloat16 scalar would not convert


def is_dense_like(gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.shape == shape and gradient.dtype == dtype


def has_static_shapes(variable: Variable) -> bool:
    return tracing_for_xla()


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def compiled_settings(find_renewal: FindRenewal) -> settings.Settings:
    return settings.Settings()


def is_within_step() -> bool:
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    return is_tracing() or bool(in_replica)


def branches_freely(condition: Tensor) -> bool:
    return not (tracing_for_xla() or tf.config.get_visible_devices("GPU"))


def should_branch(variable: Variable) -> bool:
    device = tf.DeviceSpec.from_string(variables.resource_of(variable).device)
    return is_tracing() and device.device_type == "CPU"


def run_if(condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
    def run_once(*_: Tensor) -> list[Tensor]:
        action()
        return [tf.constant(False)]

    if tracing_for_xla():
        # A loop of zero or one turns: XLA updates a loop's state in place, but copies a `cond`'s.
        tf.while_loop(lambda pending: pending, run_once, [condition])
    else:
        tf.cond(condition, run_once, lambda: [tf.constant(False)])


def after(tensors: Sequence[Tensor], value: Tensor) -> Tensor:
    if not tracing_for_xla():
        return value
    # A real dependency, which XLA cannot optimize away: no sign is ever 2.
    probes = [tf.reduce_sum(x[(slice(1),) * len(x.shape)]) for x in map(tensor, tensors)]
    never = tf.reduce_any([tf.sign(probe) == 2 for probe in probes])
    return tf.where(never, tf.zeros_like(value), value)


def exchange_if(
    condition: Tensor, pairs: Iterable[tuple[Variable, Variable]], readers: Sequence[Tensor] = ()
) -> None:
    pairs = list(pairs)

    def exchange() -> None:
        for first, second in pairs:
            held = copy(read(first))
            write(first, read(second))
            write(second, held)

    run_if(after(readers, condition) if readers else condition, exchange, [])


def can_raise() -> bool:
    return not tracing_for_xla()  # XLA drops assertions


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if tf.executing_eagerly():
        if condition:
            raise error
    elif can_raise():
        tf.debugging.Assert(~condition, [str(error)])


def call_if(condition: Tensor, action: Callable[[], None]) -> None:
    def call() -> bool:
        action()
        return True

    if not tracing_for_xla():
        tf.cond(condition, lambda: tf.numpy_function(call, [], tf.bool), lambda: False)


def may_train() -> bool:
    return True


def as_update(function: Function) -> Function:
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    return nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    scope: AbstractContextManager[Any] = tf.init_scope()
    return scope
