"""Running a table's constraint on its touched rows alone, where that gives the same weights."""

from collections.abc import Callable
from typing import Any

import keras
from keras import constraints

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.keras_hooks.watching import Watcher, watch
from talweg.backend import Tensor, Variable, native

_BY_NORM = (constraints.MaxNorm, constraints.UnitNorm, constraints.MinMaxNorm)
_DUE = "whole_pass_due"
_ROUNDING = {"rtol": 1e-4, "atol": 1e-6}  # Keras's constraints add an epsilon to the norm each time


def acts_by_rows(table: Variable) -> bool:
    """Whether its constraint sees one row at a time, and leaves a row that meets it alone."""
    constraint = table.constraint
    if type(constraint) not in _BY_NORM:
        return type(constraint) is constraints.NonNeg
    axes = constraint.axis if isinstance(constraint.axis, list | tuple) else [constraint.axis]
    is_within_rows = all(axis is not None and axis % len(table.shape) for axis in axes)
    return is_within_rows and getattr(constraint, "rate", 1) == 1


class RowConstraints(Watcher):
    """Makes the one pass over all rows: at the first update, and after new weights are set."""

    def __init__(self, counter: Variable, update_count: Callable[[], Tensor]) -> None:
        self._counter, self._update_count = counter, update_count
        self._settings = compiled_settings()
        self._constraints: dict[int, Any] = {}
        self._tables: list[Variable] = []
        self._due = 0

    def start(self, tables: list[Variable]) -> None:
        self._tables = list(filter(acts_by_rows, tables))
        self._constraints = {id(table): table.constraint for table in self._tables}
        if self._tables:
            for variable in (*self._tables, self._counter):
                watch(variable, self)
            self._look_at(self._tables)

    def has(self, table: Variable) -> bool:
        """A plain `tf.Variable` cannot be watched."""
        is_known = table.constraint is self._constraints.get(id(table), False)
        return is_known and isinstance(table, keras.Variable)

    def pass_over_if_due(
        self, tables: list[Variable], constrain_one: Callable[[Variable], None]
    ) -> None:
        def constrain() -> None:
            for table in tables:
                constrain_one(table)

        self._settings.note_use()
        updates = self._update_count()
        if native.is_tracing():
            due = self._settings.number(_DUE, float(self._due), "float32")
            native.run_if(native.tensor(updates, "float32") == due, constrain, tables)
        elif int(updates) == self._due:
            constrain()

    def _look_at(self, tables: list[Variable]) -> None:
        """A resumed run must not make the pass again, as it moves every row by a rounding error."""
        if not all(map(keras_private.holds_value, (*tables, self._counter))):
            return  # JAX's `fit` has the state
        now = int(keras.ops.convert_to_numpy(self._update_count()))
        if now != self._due and not all(map(_is_met, tables)):
            self._due = now
            self._settings.change(_DUE, float(now))

    def after_assign(self, variable: Variable, is_handed_back: bool) -> None:
        if not is_handed_back:
            self._look_at([variable] if id(variable) in self._constraints else self._tables)

    def after_load(self) -> None:
        self._look_at(self._tables)

    def before_freeze(self, variable: Variable, is_frozen: bool) -> None:
        if not is_frozen:
            self.after_assign(variable, is_handed_back=False)


def _is_met(table: Variable) -> bool:
    if table.constraint is None:
        return True
    weights = native.read(table)
    return bool(keras.ops.all(keras.ops.isclose(table.constraint(weights), weights, **_ROUNDING)))
