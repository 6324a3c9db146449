"""The state of `catch_up`, which says what each row of a table still owes.

A table has three *totals*: a clock, which counts the updates that it took part in, and in two parts
the sum of `-log(1 - share)` over their decays. Each row notes where both stood at its last update.
All are floats, so that they pass through a row kernel like any other state.
"""

from collections.abc import Sequence
from typing import NamedTuple

from talweg._core.keras_hooks.watching import own_writes, watchers_of
from talweg._core.variables import name_of
from talweg.backend import Tensor, Variable, native
from talweg.engine.gradients import along_rows
from talweg.engine.state.following import Follower
from talweg.engine.state.making import Maker
from talweg.engine.step import State

TOUCHED_AT, MOVED_AHEAD, DECAYED_TO = FIELDS = (
    "catch_up_touched_at",
    "catch_up_moved_ahead",
    "catch_up_decayed_to",
)
"""What a row notes. One variable holds all three, so that a kernel fetches them at once."""

_NOTES, _TOTALS = "catch_up_notes", "catch_up_totals"
_TURN = 2.0**24  # the clock starts again where float32 would stop counting
_LARGEST_SHARE = 1 - 2.0**-24


def is_of_catch_up(name: str) -> bool:
    """Of a variable's name. A file may lack these, as all zeros say that nothing is owed."""
    return name.endswith((_NOTES, _TOTALS))


def without_catch_up(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if not is_of_catch_up(name_of(variable))]


def steps_since(then: Tensor, clock: Tensor) -> Tensor:
    steps = clock - then
    return native.where(steps < 0, steps + _TURN, steps)


def advance(totals: Sequence[Variable], moves: Tensor, shares: Tensor) -> Sequence[Tensor]:
    """Count one update for several tables at once.

    Args:
        moves: For each table 1, or 0 if it sits this update out.
        shares: What the update's weight decay takes off each.

    Returns:
        For each table its clock, and the sum of its decay before and after this update.
    """
    old = native.reshape(native.stack([native.read(each) for each in totals]), (-1, 3))
    clock, decay, lost = native.unstack(old, axis=1)
    counted = native.where(clock + moves < _TURN, clock + moves, 0.0)
    # Kahan's summation: after millions of steps, one more share is less than the sum's rounding.
    due = lost - native.log1p(-native.minimum(shares, _LARGEST_SHARE)) * moves
    summed = decay + due
    new = native.reshape(native.stack([counted, summed, due - (summed - decay)]), (1, 3, -1))
    for variable, value in zip(totals, native.unstack(new, axis=2), strict=True):
        native.write(variable, value)
    return native.unstack(native.stack([clock, decay, summed]), axis=1)


class Debts(NamedTuple):
    """Those of one table."""

    table: Variable
    notes: Variable
    totals: Variable

    @classmethod
    def added_to(cls, maker: Maker, table: Variable, totals_dtype: str) -> "Debts":
        notes = maker.add_slot(table, _NOTES, shape=(table.shape[0], len(FIELDS)))
        # A matrix, so that nothing takes it for one number a row of a table of three.
        return cls(table, notes, maker.add_slot(table, _TOTALS, 0.0, (1, 3), totals_dtype))

    def fields_of(self, notes: Tensor) -> State:
        """Of some rows of `notes`, each shaped to broadcast against those of the table."""
        fields = (along_rows(x, len(self.table.shape)) for x in native.unstack(notes, axis=1))
        return dict(zip(FIELDS, fields, strict=True))

    def notes_of(self, state: State) -> Tensor:
        fields = native.stack([native.reshape(state[name], (-1,)) for name in FIELDS])
        return native.einsum("fr->rf", fields)

    def forgive(self, rows: Tensor | None = None) -> None:
        """These rows, or all, move no more for the steps so far. Their state still fades."""
        notes = self.fields_of(native.read(self.notes))
        totals = native.cast_like(native.read(self.totals), notes[TOUCHED_AT])
        clock, decay, _ = native.unstack(native.reshape(totals, (3,)))
        gaps = steps_since(notes[TOUCHED_AT], clock)
        paid = {MOVED_AHEAD: gaps, DECAYED_TO: native.zeros_like(gaps) + decay}
        if rows is not None:
            mask = along_rows(rows, len(self.table.shape))
            paid = {name: native.where(mask, paid[name], notes[name]) for name in paid}
        native.write(self.notes, self.notes_of(notes | paid))


class DebtKeeper:
    """Forgives the rows that something other than an update sets; a `following.CopyKeeper`."""

    def __init__(self, counter: Variable, debts: Sequence[Debts]) -> None:
        self._counter, self.debts = counter, {id(each.table): each for each in debts}
        tables, copies = [d.table for d in debts], [[d.notes, d.totals] for d in debts]
        self._follower = _DebtFollower(self, tables, copies)

    def call_counter(self) -> Variable:
        return self._counter

    def hides_live_weights(self) -> bool:
        return False

    def follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """A row that keeps its value keeps its debts, as under a callback that prunes."""
        rows = None
        if not is_whole:
            rows = native.nonzero_rows(native.tensor(value != native.read(weight), "float32"))
        self.debts[id(weight)].forgive(rows)

    def restart(self, weight: Variable) -> None:
        self.debts[id(weight)].forgive()


class _DebtFollower(Follower):
    def _take_in_old_value(self, weight: Variable) -> None:
        """What a row owes does not depend on its value."""

    def before_freeze(self, variable: Variable, is_frozen: bool) -> None:
        """A frozen table's totals stand still."""


def forgive_rows(table: Variable, rows: Tensor) -> None:
    """In each optimizer that catches this table up. `rows` has a flag for each."""
    with own_writes():
        for watcher in watchers_of(table):
            if isinstance(watcher, Follower) and isinstance(watcher.keeper, DebtKeeper):
                watcher.keeper.debts[id(table)].forgive(native.placed(rows, table))
