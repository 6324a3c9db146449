"""The JAX back end; see `protocol.Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from talweg.backend import self_placing
from talweg.backend.jax import branches, rows, settings, versions
from talweg.backend.jax import kernels as kernels
from talweg.backend.jax import processes as processes
from talweg.backend.jax.memory import own_memory as own_memory
from talweg.backend.protocol import Function, FusedJob, Runner, Tensor, Variable

absolute = jnp.abs
copy = jnp.copy
cos = jnp.cos
exp = jnp.exp
expm1 = jnp.expm1
floor = jnp.floor
isfinite = jnp.isfinite
log1p = jnp.log1p
sign = jnp.sign
sqrt = jnp.sqrt
tanh = jnp.tanh
argsort = jnp.argsort
einsum = jnp.einsum
precise_einsum: Callable[..., Tensor] = partial(jnp.einsum, precision="highest")
eigh = jnp.linalg.eigh
qr = jnp.linalg.qr
zeros_like = jnp.zeros_like
reshape = jnp.reshape
stack = jnp.stack
maximum = jnp.maximum
minimum = jnp.minimum
where = jnp.where

placed = self_placing.placed
unusual_places = self_placing.unusual_places
on_device_of = self_placing.on_device_of
start_counter = self_placing.start_counter
nonzero_rows = rows.nonzero_rows
sparse_parts = rows.sparse_parts
scaled = rows.scaled
traced_parts = rows.traced_parts
merge_rows = rows.merge_rows
touched_parts = rows.touched_parts
densify = rows.densify
read_rows = rows.read_rows
write_rows = rows.write_rows
integer_rows_dtype = rows.integer_rows_dtype
why_dense = rows.why_dense
is_only_looked_up = rows.is_only_looked_up
table_sized_work = rows.table_sized_work
lookup = rows.lookup
expect_rows = rows.expect_rows
after = branches.after
run_if = branches.run_if
exchange_if = branches.exchange_if
is_tracing = is_within_step = settings.is_tracing
compiled_settings = settings.Settings

_WORTH_COMPILING = 2**18  # elements
_WORTH_JOINING = 2**14


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, float):
        value = np.asarray(value, dtype or "float32")
    return keras.ops.convert_to_tensor(value, dtype, sparse=False)


def constant(values: tuple[float, ...], dtype: str) -> Tensor:
    return tensor(np.array(values, dtype), dtype)


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return value.astype(other.dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return jax.lax.bitcast_convert_type(x, dtype)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return jnp.take(x, indices, axis, mode="clip")


def unstack(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    return list(jnp.unstack(x, axis=axis))


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left, values, right.T


def choose(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def lerp(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share


@partial(jax.jit, inline=True)
def blend(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return jnp.where(share < 1, lerp(start, end, share), end)


def all_finite(x: Tensor) -> Tensor:
    return jnp.isfinite(x).all()


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    return jnp.sum(x, axes, keepdims=keepdims)


def join_small(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    small = [x.ravel() for x in tensors if x.size <= _WORTH_JOINING and x.dtype == "float32"]
    if len(small) < 2 or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return tensors
    others = [x for x in tensors if x.size > _WORTH_JOINING or x.dtype != "float32"]
    return [jnp.concatenate(small), *others]


def norm(tensors: Sequence[Tensor], dtype: str, times: float) -> Tensor:
    wide = [x.astype(dtype) if times == 1 else x.astype(dtype) * times for x in tensors]
    return jnp.sqrt(jnp.stack([jnp.sum(x * x) for x in wide]).sum())


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return jnp.expand_dims(x, axis)


def known_values(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any] | None]:
    fetched = jax.device_get([None if isinstance(x, jax.core.Tracer) else x for x in arrays])
    return [None if x is None else np.asarray(x) for x in fetched]


def host_bytes(x: Tensor) -> Any:
    if not x.is_fully_addressable and x.is_fully_replicated:
        x = x.addressable_data(0)  # the whole would keep its buffer from being donated again
    return np.asarray(x).ravel().view("uint8")


def has_value(variable: Variable) -> bool:
    return True


def was_restored(variables: Sequence[Variable]) -> bool:
    return False


def read(variable: Variable) -> Tensor:
    return variable.value


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


read_counter, write_counter = read, write


def is_dense_like(gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
    return isinstance(gradient, jax.Array) and (gradient.shape, gradient.dtype) == (shape, dtype)


def has_static_shapes(variable: Variable) -> bool:
    return True


def branches_freely(condition: Tensor) -> bool:
    return bool(jax.default_backend() == "cpu")


def should_branch(variable: Variable) -> bool:
    return is_tracing() and jax.default_backend() == "cpu"


def can_fuse_now() -> bool:
    return not is_tracing()  # else XLA is about to fuse the whole step


def fuse(job: FusedJob) -> Runner | None:
    if not job.jit_compile or (job.jit_compile == "auto" and job.size() < _WORTH_COMPILING):
        return None
    function = jax.jit(job.function)

    def run(inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        inputs = inputs or [source.value for source in job.sources]
        own_scalars = job.scalars_of_targets(scalars, unstack)
        for given, variables, own in zip(inputs, job.targets, own_scalars, strict=True):
            values = function(given, [variable.value for variable in variables], own)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    return run


def summed_replicas() -> int:
    return 1


separate_replicas = summed_replicas


def share_copies(weight: Variable, copies: Sequence[Variable]) -> None:
    """Nothing to do: a weight has one value from the start."""


def share_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: XLA partitions the step."""


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    action(gradients)


in_replicas = across_replicas


def can_raise() -> bool:
    # A compiled step that fails takes the variables that were donated to it along.
    return not is_tracing()


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if not can_raise():
        jax.lax.cond(condition, lambda: jax.debug.callback(defer), lambda: None)
    elif condition:
        raise error


def call_if(condition: Tensor, action: Callable[[], None]) -> None:
    if not isinstance(condition, jax.core.Tracer) and condition:
        action()


def may_train() -> bool:
    return True


def as_update(function: Function) -> Function:
    return function


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    # Under Keras's "explicit_x64", JAX would round them to float32.
    return versions.with_float64() if dtype == "float64" else nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    """Only in a trace: it would also fold the program that shards a slot into one whole array."""
    scope: AbstractContextManager[Any] = (
        jax.ensure_compile_time_eval() if is_tracing() else nullcontext()
    )
    return scope
