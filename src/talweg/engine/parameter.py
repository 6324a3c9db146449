"""One variable with its state, and the two ways to run a rule on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from talweg.backend import Tensor, Variable, native
from talweg.engine.rows import Gradient, TouchedRows, along_rows
from talweg.engine.step import State, Traits

BoundRule: TypeAlias = Callable[[Tensor, Tensor, State], tuple[Tensor, State]]
"""A rule whose step is fixed: (gradient, weight, state) to (weight, state)."""


@dataclass(eq=False)
class Parameter:
    variable: Variable
    dtype: str
    is_table: bool
    traits: Traits
    slots: dict[str, Variable] = field(default_factory=dict)


class Update(NamedTuple):
    """A parameter's gradient and, for a dense one, the mask of what it may change."""

    parameter: Parameter
    gradient: Gradient
    mask: Tensor | None

    @classmethod
    def of(cls, parameter: Parameter, gradient: Gradient) -> "Update":
        if not parameter.is_table or isinstance(gradient, TouchedRows):
            return cls(parameter, gradient, None)
        if parts := native.touched_parts(gradient):
            return cls(parameter, TouchedRows(*parts), None)
        touched = along_rows(native.nonzero_rows(gradient), len(parameter.variable.shape))
        return cls(parameter, gradient, touched)

    def run(self, rule: BoundRule) -> None:
        if isinstance(self.gradient, TouchedRows):
            _run_on_rows(rule, self.parameter, *self.gradient)
        else:
            _run_densely(rule, *self)


def _run_on_rows(rule: BoundRule, parameter: Parameter, ids: Tensor, gradient: Tensor) -> None:
    weight = native.tensor(native.read_rows(parameter.variable, ids), parameter.dtype)
    state = {name: native.read_rows(slot, ids) for name, slot in parameter.slots.items()}
    new_weight, new_state = rule(gradient, weight, state)
    for name, slot in parameter.slots.items():
        native.write_rows(slot, ids, new_state[name])
    native.write_rows(parameter.variable, ids, new_weight)


def _run_densely(
    rule: BoundRule, parameter: Parameter, gradient: Tensor, mask: Tensor | None
) -> None:
    weight = native.tensor(native.read(parameter.variable), parameter.dtype)
    state = {name: native.read(slot) for name, slot in parameter.slots.items()}
    new_weight, new_state = rule(gradient, weight, dict(state))
    if mask is not None:
        new_weight = native.where(mask, new_weight, weight)
        new_state = {name: native.where(mask, new_state[name], state[name]) for name in state}
    # A rule may hand an input back under another name, and on torch that is live memory.
    inputs = {id(value) for value in (weight, *state.values())}
    new_state = {name: native.copy(x) if id(x) in inputs else x for name, x in new_state.items()}
    native.write(parameter.variable, new_weight)
    for name, slot in parameter.slots.items():
        native.write(slot, new_state[name])
