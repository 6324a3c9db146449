"""One variable with its state, and the two ways to run a rule on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras

from talweg._core.notices import is_large
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.gradients import CheckedRows, Gradient, TouchedRows, along_rows
from talweg.engine.rule import Slot
from talweg.engine.state import rounding
from talweg.engine.state.debts import Debts
from talweg.engine.state.making import Maker, add_integers
from talweg.engine.step import TABLE_TOTALS, State, Step, Traits
from talweg.engine.update.formula import Formula
from talweg.engine.update.numbers import StepNumbers
from talweg.engine.update.settings import Settings


@dataclass(eq=False)
class Parameter:
    """`narrow` names the slots that are stored in bfloat16. For `set`, see `GroupScales`."""

    variable: Variable
    dtype: str
    is_table: bool
    traits: Traits
    slots: dict[str, Variable] = field(default_factory=dict)
    narrow: list[str] = field(default_factory=list)
    set: int = 0
    ema_average: Variable | None = None
    debts: Debts | None = None

    def __post_init__(self) -> None:
        # Read once: through the variable, each would cost as much as a small tensor's update.
        self.shape = tuple(self.variable.shape)
        self.stored_dtype = keras.backend.standardize_dtype(self.variable.dtype)
        self.is_rounded = self.stored_dtype in rounding.DROPPED  # or any of its slots
        self.is_overwritten, self.is_large = is_overwritten(self.variable), is_large(self.variable)
        self._row_layout: tuple[Any, ...] | None = None

    def add_slot(self, maker: Maker, name: str, slot: Slot, state_dtype: str | None) -> None:
        narrow_dtype = state_dtype if slot.shape is None and not slot.exact else None
        dtype, initial = narrow_dtype, slot.initial
        if narrow_dtype and self.is_table:
            dtype = native.integer_rows_dtype(rounding.BITS, stand_in=narrow_dtype)
            if dtype == rounding.BITS:
                initial = int(rounding.converted(initial, rounding.BITS))
            self.slots[name] = add_integers(maker, dtype, self.variable, name, initial)
        else:
            self.slots[name] = maker.add_slot(self.variable, name, initial, slot.shape, dtype)
        if narrow_dtype:
            self.narrow.append(name)
            self.is_rounded = True

    def row_layout(self) -> tuple[Any, ...]:
        """Equal for two tables whose columns have rows of the same shapes and dtypes."""
        if self._row_layout is None:
            slots = [(name, tuple(slot.shape)) for name, slot in self.slots.items()]
            own = [(name, shape[:1] == self.shape[:1], shape[1:]) for name, shape in slots]
            dtypes = self.stored_dtype, *self.narrow
            self._row_layout = self.shape[1:], self.debts is None, dtypes, *own
        return self._row_layout

    def columns(self) -> list[Variable]:
        """What an update writes."""
        return [self.variable, *self.slots.values(), *([self.debts.notes] if self.debts else [])]

    def has_room_for(self, wanted: dict[str, Slot]) -> bool:
        shapes = {name: tuple(slot.shape) for name, slot in self.slots.items()}
        return self.is_overwritten or all(
            shapes.get(name) == (self.shape if slot.shape is None else tuple(slot.shape))
            for name, slot in wanted.items()
        )

    def state_of(self, stored: Sequence[Tensor]) -> State:
        """What a rule sees, from the values of the `columns` after the first."""
        state = dict(zip(self.slots, stored, strict=False))
        state |= {name: rounding.widened(state[name], self.dtype) for name in self.narrow}
        return state | self.debts.fields_of(stored[-1]) if self.debts else state

    def stored_for(self, state: State) -> list[Tensor]:
        """The reverse of `state_of`."""
        stored = [
            rounding.bits_of(state[name]) if slot.dtype == rounding.BITS else state[name]
            for name, slot in self.slots.items()
        ]
        return [*stored, self.debts.notes_of(state)] if self.debts else stored

    def read_state(self, ids: Tensor | None = None) -> State:
        """Whole, or the rows `ids`."""
        own = self.columns()[1:]
        return self.state_of(
            [native.read(v) if ids is None else native.read_rows(v, ids) for v in own]
        )

    def write_state(self, state: State, ids: Tensor | None = None) -> None:
        for variable, value in zip(self.columns()[1:], self.stored_for(state), strict=True):
            if ids is None:
                native.write(variable, value)
            else:
                native.write_rows(variable, ids, value)

    def rounded_columns(self) -> dict[int, int]:
        """For the places among `columns` of those in half precision, their number in `rounding`."""
        places = {1 + list(self.slots).index(name): slot for slot, name in enumerate(self.narrow)}
        return places | ({0: rounding.OF_WEIGHT} if self.stored_dtype in rounding.DROPPED else {})

    def storable(
        self, weight: Tensor, state: State, ids: Tensor | None, updates: Tensor
    ) -> tuple[Tensor, State]:
        """Rounding to the nearest value would lose every update of less than half a digit."""
        if not self.is_rounded:
            return weight, state
        noise = rounding.noise(self.shape, ids, updates)
        if self.stored_dtype in rounding.DROPPED:
            weight = rounding.rounded(weight, noise, rounding.OF_WEIGHT, self.stored_dtype)
        narrow = {n: rounding.rounded(state[n], noise, i) for i, n in enumerate(self.narrow)}
        return weight, state | narrow


class Update(NamedTuple):
    """A parameter's gradient.

    Attributes:
        mask: For a dense gradient, what it may change.
        constraint: One that runs with the rule, on the rows that it changes.
        totals: For a table that catches up, the vector of this update's `TABLE_TOTALS`.
    """

    parameter: Parameter
    gradient: Gradient
    mask: Tensor | None
    constraint: Callable[[Tensor], Tensor] | None = None
    totals: Tensor | None = None

    @classmethod
    def of(cls, parameter: Parameter, gradient: Gradient, masks: Mapping[int, Tensor]) -> "Update":
        if isinstance(gradient, CheckedRows):
            return cls(parameter, gradient, None)
        if not parameter.is_table:
            return cls(parameter, gradient, masks.get(id(parameter.variable)))
        if parts := native.touched_parts(gradient):
            return cls(parameter, TouchedRows(*parts), None)
        touched = along_rows(native.nonzero_rows(gradient), len(parameter.variable.shape))
        return cls(parameter, gradient, touched)

    def formula(self, settings: Settings) -> Formula:
        traits, constraint = self.parameter.traits, self.constraint
        is_lazy = self.parameter.is_table or isinstance(self.gradient, CheckedRows)
        catches_up = self.totals is not None
        return Formula(settings.rule, settings.cautious, traits, is_lazy, catches_up, constraint)

    def step(self, numbers: StepNumbers, dtype: str) -> Step:
        step = numbers.of_set(self.parameter.set, dtype)
        if self.totals is None:
            return step
        totals = zip(TABLE_TOTALS, native.unstack(native.tensor(self.totals, dtype)), strict=True)
        return replace(step, shared=step.shared | dict(totals))

    def overwriting_value(self) -> Tensor:
        """For a variable whose "gradient" is its next value."""
        if self.mask is None:
            return self.gradient
        kept = native.tensor(self.parameter.variable, self.parameter.dtype)
        return native.where(self.mask, self.gradient, kept)

    def run_on_rows(self, formula: Formula, step: Step) -> None:
        parameter, (ids, gradient) = self.parameter, self.gradient
        weight = native.tensor(native.read_rows(parameter.variable, ids), parameter.dtype)
        new_weight, new_state = formula(step, gradient, weight, parameter.read_state(ids))
        new_weight, new_state = parameter.storable(new_weight, new_state, ids, step.updates)
        # A new value need not depend on the old one: Adan's `previous_gradient` does not.
        ids = native.after([new_weight, *new_state.values()], ids)
        parameter.write_state(new_state, ids)
        native.write_rows(parameter.variable, ids, new_weight)

    def run_densely(self, formula: Formula, step: Step) -> None:
        parameter, gradient, mask, *_ = self
        weight = native.tensor(native.read(parameter.variable), parameter.dtype)
        state = parameter.read_state()
        new_weight, new_state = formula(step, gradient, weight, dict(state))
        new_weight, new_state = parameter.storable(new_weight, new_state, None, step.updates)
        if mask is not None:
            new_weight = native.where(mask, new_weight, weight)
            new_state = {name: native.where(mask, new_state[name], state[name]) for name in state}
        # A rule may hand an input back under another name, and on torch that is live memory.
        inputs = {id(value) for value in (weight, *state.values())}
        new_state = {
            name: native.copy(x) if id(x) in inputs else x for name, x in new_state.items()
        }
        native.write(parameter.variable, new_weight)
        parameter.write_state(new_state)
