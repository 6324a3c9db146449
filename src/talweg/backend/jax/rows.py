"""Row-sparse gradients on JAX."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras

from talweg.backend.jax import versions
from talweg.backend.jax.settings import is_tracing
from talweg.backend.jax.trace import obstacle, scattered_parts
from talweg.backend.protocol import (
    KERAS_LOSS_SCALER_CURE,
    OTHER_USE,
    IdsAndValues,
    Tensor,
    Variable,
)

_NAN = 0x7FC0  # in bfloat16


def nonzero_rows(x: Tensor) -> Tensor:
    return jnp.any(x != 0, axis=tuple(range(1, x.ndim)))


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
    position = jnp.where(in_range, _first_place(ordered, ids), size)
    sums = jax.ops.segment_sum(values, position, size)
    return jnp.where(nonzero_rows(sums), ordered, row_count), sums


def _first_place(ordered: Tensor, ids: Tensor) -> Tensor:
    """By the methods that JAX recommends: a loop on CPUs, and a sort on accelerators."""
    return jax.lax.platform_dependent(
        ordered,
        ids,
        cpu=partial(jnp.searchsorted, method="scan"),
        default=partial(jnp.searchsorted, method="sort"),
    )


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    return None


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    return jnp.zeros((row_count, *values.shape[1:]), values.dtype).at[ids].set(values, mode="drop")


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return variable.value.at[ids].get(mode="clip")


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    table = variable.value
    variable.assign(table.at[ids].set(values.astype(table.dtype), mode="drop"))


def integer_rows_dtype(dtype: str, stand_in: str) -> str:
    return dtype


def lookup(table: Variable, ids: Tensor) -> Tensor:
    is_plain = isinstance(table, keras.Variable) and isinstance(ids, jax.Array)
    if is_plain and table.dtype == "bfloat16" and is_tracing() and jax.default_backend() == "cpu":
        return _take_bits(table.value, ids)
    return keras.ops.take(table, ids, axis=0)


@jax.custom_jvp
def _take_bits(table: Tensor, ids: Tensor) -> Tensor:
    """XLA would widen each bfloat16 and round it again, twice, which costs more than the lookup."""
    bits = jax.lax.bitcast_convert_type(table, "uint16")
    return jax.lax.bitcast_convert_type(jnp.take(bits, ids, 0, fill_value=_NAN), table.dtype)


_take_bits.defjvps(lambda tangent, rows, table, ids: jnp.take(tangent, ids, 0), None)


def expect_rows(tables: Sequence[Variable], loss: Tensor) -> None:
    """Nothing to do: the rows are read off the trace afterwards."""


def is_only_looked_up(variable: Variable, gradient: Tensor) -> bool:
    return bool(scattered_parts(gradient))


def why_dense(table: Variable, gradient: Tensor, may_have_scaler: bool) -> str:
    if not versions.shows_rows():
        return versions.unknown_version()
    primitive = obstacle(gradient)
    if may_have_scaler and primitive in ("div", "mul", None) and is_tracing():
        return KERAS_LOSS_SCALER_CURE
    if primitive is None:
        return (
            "its gradient is not computed and applied in one jitted function. Compile the model "
            "with `jit_compile=True`, or do both within one `jax.jit`."
        )
    if primitive in ("scan", "while", "cond", "remat", "checkpoint"):
        return f"it is looked up inside `{primitive}`. Look it up before, and pass the rows in."
    return OTHER_USE


def table_sized_work(table: Variable, has_kernel: bool) -> str | None:
    is_widened = versions.WIDENS_BFLOAT16_ON_CPU and jax.default_backend() == "cpu"
    if table.dtype == "bfloat16" and is_widened and not has_kernel:
        return (
            "on CPUs, JAX before 0.11.2 widens a whole bfloat16 table to write one row, unless a "
            "row kernel writes it. Use `mixed_bfloat16`."
        )
    return None
