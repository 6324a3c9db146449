"""Reads a table's touched rows off the trace of its dense gradient.

Under `jit`, the gradient of a lookup is a scatter-add of (ids, values) into zeros. Once the
optimizer uses those two instead, XLA drops the dense gradient as dead code.

This is the one place that touches JAX's tracer internals (`parent`, `in_tracers`, `val`).
Whatever is not exactly the known structure gives None, and so the dense path.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from talweg.backend.protocol import IdsAndValues, Tensor

# Both drop the updates that are out of range, as `merge_rows` does.
_DROPPING_MODES = (
    jax.lax.GatherScatterMode.FILL_OR_DROP,
    jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS,
)


@dataclass(frozen=True)
class _Computed:
    """A variable inside a nested `jit`, whose value the outer trace cannot use."""

    variable: Any
    jaxpr: Any
    arguments: list[Any]


def scattered_parts(gradient: Tensor) -> list[IdsAndValues] | None:
    """The (ids, values) pairs whose scatter-adds sum to `gradient`, if that is all it is."""
    found = _read(gradient)
    return found if isinstance(found, list) else None


def obstacle(gradient: Tensor) -> str | None:
    """The primitive that keeps a gradient from being read; None if it is not from this trace."""
    found = _read(gradient)
    return found if isinstance(found, str) else None


def _read(gradient: Tensor) -> list[IdsAndValues] | str | None:
    if not isinstance(gradient, jax.core.Tracer):
        return None
    try:
        return _collect(gradient)
    except (AttributeError, KeyError):  # another kind of tracer, or another version of JAX
        return None


def _collect(gradient: Tensor) -> list[IdsAndValues] | str | None:
    parts = []
    pending = [gradient]
    while pending:
        term = pending.pop()
        origin = _origin(term)
        # `add` broadcasts, so a smaller term would reach rows that it does not name.
        if origin is None or _type(term).shape != gradient.shape:
            return None if term is gradient else "add"
        primitive, params, operands = origin
        if primitive in ("add_any", "add"):
            pending += operands
        elif primitive == "convert_element_type" and _is_half(operands[0]):
            pending += operands  # mixed precision: Keras cast the table before the lookup
        elif primitive == "scatter-add" and _scatters_whole_rows(params, gradient, *operands[1:]):
            pending.append(operands[0])
            parts.append((operands[1], operands[2]))
        elif not (primitive == "broadcast_in_dim" and _is_zero(operands[0])):
            return primitive
    return parts


def _origin(value: Any) -> tuple[str, dict[str, Any], list[Any]] | None:
    """The primitive, parameters and operands that made `value`, looking through `jit`."""
    while True:
        if isinstance(value, _Computed):
            variable = value.variable
            equation = next((e for e in value.jaxpr.eqns if variable in e.outvars), None)
            if equation is None:
                return None
            operands = [_resolve(v, value.jaxpr, value.arguments) for v in equation.invars]
        elif isinstance(value, jax.core.Tracer) and value.parent is not None:
            variable, equation = value.val, value.parent
            operands = list(equation.in_tracers)
        else:
            return None
        if equation.primitive.name != "jit":
            return equation.primitive.name, equation.params, operands
        jaxpr = equation.params["jaxpr"].jaxpr
        value = _resolve(jaxpr.outvars[equation.outvars.index(variable)], jaxpr, operands)


def _resolve(atom: Any, jaxpr: Any, arguments: list[Any]) -> Any:
    if isinstance(atom, Literal):
        return atom
    if atom in jaxpr.invars:
        return arguments[jaxpr.invars.index(atom)]
    return _Computed(atom, jaxpr, arguments)


def _type(value: Any) -> Any:
    return (value.variable if isinstance(value, _Computed) else value).aval


def _is_half(value: Any) -> bool:
    return _type(value).dtype.name in ("float16", "bfloat16")


def _is_zero(value: Any) -> bool:
    atom = value.val if isinstance(value, jax.core.Tracer) else value
    return isinstance(atom, Literal) and not np.any(np.asarray(atom.val))


def _scatters_whole_rows(params: dict[str, Any], table: Tensor, ids: Any, values: Any) -> bool:
    if not (isinstance(ids, jax.core.Tracer) and isinstance(values, jax.core.Tracer)):
        return False
    id_shape = ids.shape[:-1]
    expected = jax.lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(id_shape), values.ndim)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
    )
    return bool(
        params["dimension_numbers"] == expected
        and params["mode"] in _DROPPING_MODES
        and ids.shape[-1] == 1
        and values.shape == (*id_shape, *table.shape[1:])
    )
