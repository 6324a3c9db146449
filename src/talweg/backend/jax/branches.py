"""Conditional work within a compiled step, without a copy of any table."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import keras

from talweg.backend.protocol import Tensor, Variable
from talweg.backend.scopes import current_stateless_scope

Sides: TypeAlias = tuple[list[Tensor], list[Tensor]]


def _once_if(condition: Tensor, function: Callable[[Tensor, Any], Any], state: Any) -> Any:
    # A loop of zero or one turns: XLA updates a loop's state in place, but copies a `cond`'s.
    return jax.lax.fori_loop(0, condition.astype("int32"), function, state)


def run_if(condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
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

    after = _once_if(condition, run_once, [variable.value for variable in variables])
    for variable, value in zip(variables, after, strict=True):
        variable.assign(value)


def exchange_if(condition: Tensor, pairs: Iterable[tuple[Variable, Variable]]) -> None:
    pairs = list(pairs)
    firsts, seconds = [a.value for a, _ in pairs], [b.value for _, b in pairs]
    if isinstance(condition, jax.core.Tracer):
        # Three XORs, so that the step need not reserve a table-sized temporary for a rare case.
        firsts, seconds = jax.lax.platform_dependent(
            condition,
            (firsts, seconds),
            cpu=exchanged_in_three_loops,
            default=exchanged_in_one_loop,
        )
    elif condition:
        firsts, seconds = seconds, firsts
    for (first, second), a, b in zip(pairs, firsts, seconds, strict=True):
        first.assign(a)
        second.assign(b)


def exchanged_in_one_loop(condition: Tensor, sides: Sides) -> Sides:
    """On an accelerator, the host waits for each loop's condition. Barriers part the XORs."""
    barrier = jax.lax.optimization_barrier

    def exchange(_: Tensor, sides: Sides) -> Sides:
        firsts, seconds = sides
        firsts, seconds = barrier((list(map(_xor, firsts, seconds)), seconds))
        firsts, seconds = barrier((firsts, list(map(_xor, seconds, firsts))))
        return list(map(_xor, firsts, seconds)), seconds

    exchanged: Sides = _once_if(condition, exchange, sides)
    return exchanged


def exchanged_in_three_loops(condition: Tensor, sides: Sides) -> Sides:
    """On CPUs, where a loop is cheap, XLA may drop barriers and fuse the XORs into a copy."""

    def xor_if(targets: list[Tensor], others: list[Tensor]) -> list[Tensor]:
        def xor_all(turn: Tensor, values: list[Tensor]) -> list[Tensor]:
            # Without the `where`, XLA would hoist the other side's bits out of the loop.
            pairs = zip(values, others, strict=True)
            return [_xor(value, jnp.where(turn == 0, other, value)) for value, other in pairs]

        return list(_once_if(condition, xor_all, targets))

    firsts, seconds = sides
    firsts = xor_if(firsts, seconds)
    seconds = xor_if(seconds, firsts)
    return xor_if(firsts, seconds), seconds


@partial(jax.jit, inline=True)
def _xor(target: Tensor, other: Tensor) -> Tensor:
    bits = f"uint{8 * target.dtype.itemsize}"
    return (target.view(bits) ^ other.view(bits)).view(target.dtype)
