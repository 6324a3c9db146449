"""The JAX back end; see `protocol.Backend`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils

from talweg.backend.jax_trace import scattered_parts
from talweg.backend.protocol import (
    KERAS_LOSS_SCALER_CURE,
    Function,
    FusedJob,
    IdsAndValues,
    Runner,
    Tensor,
    Variable,
)
from talweg.backend.scopes import current_stateless_scope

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
eigh = jnp.linalg.eigh
qr = jnp.linalg.qr
zeros_like = jnp.zeros_like
reshape = jnp.reshape
maximum = jnp.maximum
minimum = jnp.minimum
where = jnp.where

_WORTH_COMPILING = 2**18  # elements

DENSE_GRADIENT_CURE = (
    "Use the table for lookups only (no regularizer, no tied weights, not inside `scan`), and "
    "compute and apply the gradient in one jitted function (`jit_compile=True`). "
    + KERAS_LOSS_SCALER_CURE
)


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, float):
        value = np.asarray(value, dtype or "float32")
    return keras.ops.convert_to_tensor(value, dtype, sparse=False)


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return value.astype(other.dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return jax.lax.bitcast_convert_type(x, dtype)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return jnp.take(x, indices, axis, mode="clip")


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


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return jnp.expand_dims(x, axis)


def nonzero_rows(x: Tensor) -> Tensor:
    return jnp.any(x != 0, axis=tuple(range(1, x.ndim)))


def concrete(x: Any) -> np.ndarray[Any, Any] | None:
    return None if isinstance(x, jax.core.Tracer) else np.asarray(x)


def host_bytes(x: Tensor) -> Any:
    return np.asarray(x).ravel().view("uint8")


def has_value(variable: Variable) -> bool:
    return True


def read(variable: Variable) -> Tensor:
    return variable.value


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def is_dense_like(gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
    return isinstance(gradient, jax.Array) and (gradient.shape, gradient.dtype) == (shape, dtype)


def has_static_shapes() -> bool:
    return True


def _is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def can_fuse_now() -> bool:
    return not _is_tracing()  # else XLA is about to fuse the whole step


def fuse(job: FusedJob) -> Runner | None:
    if not job.jit_compile or (job.jit_compile == "auto" and job.size() < _WORTH_COMPILING):
        return None
    function = jax.jit(job.function)

    def run(inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        inputs = inputs or [source.value for source in job.sources]
        for given, variables in zip(inputs, job.targets, strict=True):
            values = function(given, [variable.value for variable in variables], scalars)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    return run


def sparse_parts(gradient: Any) -> IdsAndValues | None:
    return None


def scaled(gradient: Any, factor: Tensor) -> Any:
    return (gradient * factor).astype(gradient.dtype)


def traced_parts(gradient: Tensor) -> IdsAndValues | None:
    parts = scattered_parts(gradient)
    if parts is None:
        return None
    row_shape = gradient.shape[1:]
    ids = [jnp.zeros(0, "int32")] + [part[0].reshape(-1) for part in parts]
    values = [jnp.zeros((0, *row_shape), gradient.dtype)]
    values += [part[1].reshape(-1, *row_shape) for part in parts]
    return jnp.concatenate(ids), jnp.concatenate(values)


@partial(jax.jit, static_argnums=2, inline=True)
def merge_rows(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    size = ids.shape[0]
    ids = ids.astype(jnp.promote_types(ids.dtype, "int32"))
    in_range = (ids >= 0) & (ids < row_count)
    ids = jnp.where(in_range, ids, row_count)
    # XLA sorts bare keys several times faster than the (key, position) pairs of `jnp.unique`.
    ordered = jnp.sort(ids, stable=False)
    # Equal ids all land on their first place in the order, and leave the other places zero.
    position = jnp.where(in_range, jnp.searchsorted(ordered, ids), size)
    sums = jax.ops.segment_sum(values, position, size)
    return jnp.where(nonzero_rows(sums), ordered, row_count), sums


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    return None


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    return jnp.zeros((row_count, *values.shape[1:]), values.dtype).at[ids].set(values, mode="drop")


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return variable.value.at[ids].get(mode="clip")


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    table = variable.value
    variable.assign(table.at[ids].set(values.astype(table.dtype), mode="drop"))


def lookup(table: Variable, ids: Tensor) -> Tensor:
    return keras.ops.take(table, ids, axis=0)


def expect_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: the rows are read off the trace afterwards."""


def table_sized_work(table: Variable) -> str | None:
    if table.dtype == "bfloat16" and jax.default_backend() == "cpu":
        return "on CPUs, JAX widens a whole bfloat16 table to write one row. Use `mixed_bfloat16`."
    return None


def run_if(condition: Tensor, action: Callable[[], None], variables: Sequence[Variable]) -> None:
    if not isinstance(condition, jax.core.Tracer):
        if condition:
            action()
        return
    outer = current_stateless_scope()

    def run_once(_: Tensor, values: list[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            if outer is not None:
                scope.state_mapping = outer.state_mapping | scope.state_mapping
            action()
        return [scope.get_current_value(variable) for variable in variables]

    # A loop of zero or one turns: XLA updates a loop's state in place, but copies a `cond`'s.
    before = [variable.value for variable in variables]
    after = jax.lax.fori_loop(0, condition.astype("int32"), run_once, before)
    for variable, value in zip(variables, after, strict=True):
        variable.assign(value)


def after(tensors: Sequence[Tensor], value: Tensor) -> Tensor:
    if not _is_tracing():
        return value
    # A real dependency, which XLA cannot optimize away: no sign is ever 2.
    probes = [x[(slice(1),) * x.ndim].sum() for x in map(tensor, tensors)]
    never = jnp.any(jnp.array([jnp.sign(probe) == 2 for probe in probes]))
    return jnp.where(never, jnp.zeros_like(value), value)


def exchange_if(condition: Tensor, pairs: Iterable[tuple[Variable, Variable]]) -> None:
    pairs = list(pairs)
    firsts, seconds = [a.value for a, _ in pairs], [b.value for _, b in pairs]
    if isinstance(condition, jax.core.Tracer):
        # Three XORs, so that the step need not reserve a table-sized temporary for a rare case.
        firsts = _xor_if(condition, firsts, seconds)
        seconds = _xor_if(condition, seconds, firsts)
        firsts = _xor_if(condition, firsts, seconds)
    elif condition:
        firsts, seconds = seconds, firsts
    for (first, second), a, b in zip(pairs, firsts, seconds, strict=True):
        first.assign(a)
        second.assign(b)


def _xor_if(condition: Tensor, targets: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    def xor(turn: Tensor, target: Tensor, other: Tensor) -> Tensor:
        bits = f"uint{8 * target.dtype.itemsize}"
        other = jnp.where(turn == 0, other, target)  # or XLA would hoist its bits out of the loop
        return (target.view(bits) ^ other.view(bits)).view(target.dtype)

    def xor_all(turn: Tensor, values: list[Tensor]) -> list[Tensor]:
        return [xor(turn, *pair) for pair in zip(values, others, strict=True)]

    return list(jax.lax.fori_loop(0, condition.astype("int32"), xor_all, targets))


def summed_replicas() -> int:
    return 1


def share_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: XLA partitions the step."""


def is_chief(model: Any) -> bool:
    return bool(jax.process_index() == 0)


def wait_for_workers(model: Any) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("talweg")


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    action(gradients)


in_replicas = across_replicas


def can_raise() -> bool:
    # A compiled step that fails takes the variables that were donated to it along.
    return not _is_tracing()


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if not can_raise():
        jax.lax.cond(condition, lambda: jax.debug.callback(defer), lambda: None)
    elif condition:
        raise error


def as_update(function: Function) -> Function:
    return function


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    # Under Keras's "explicit_x64", JAX would round them to float32.
    scope: AbstractContextManager[Any] = jax.enable_x64() if dtype == "float64" else nullcontext()
    return scope


def eagerly() -> AbstractContextManager[Any]:
    scope: AbstractContextManager[Any] = jax.ensure_compile_time_eval()
    return scope
