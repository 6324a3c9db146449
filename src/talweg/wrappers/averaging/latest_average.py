"""Latest weight averaging."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.weight_average import Average


@register
class LatestAverage(AveragedOptimizerWrapper):
    """The mean of the last `window` snapshots (LAWA; Kaddour, 2022).

    It stores `window + 1` copies of the weights. Before the first snapshot, the average is the
    current weights; until the window is full, it is the mean of the snapshots so far.

    Args:
        optimizer: Any Keras optimizer, or its name.
        window: How many snapshots to keep.
        period: Snapshots are taken after updates `period`, `2 * period`, and so on.
    """

    def __init__(
        self, optimizer: Any, window: int, period: int, name: str | None = None, **options: Any
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.window = checks.integer("window", window, minimum=1)
        self.period = checks.integer("period", period, minimum=1)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._taken = self.add_counter("snapshots_taken")
        self._snapshots = [
            [self.add_slot(variable, f"snapshot_{place}") for place in range(self.window)]
            for variable in variables
        ]

    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        return native.where(native.read(self._taken) > 0, average, weight)

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        super().update_averages(entries, before)
        now = self._update_count()
        is_due = (now != before) & (now % self.period == 0)
        state = [self._taken, *(copy for entry in entries for copy in self._copies_of(entry))]
        native.run_if(is_due, lambda: self._take_snapshot(entries), state)

    def _copies_of(self, entry: Average) -> list[Variable]:
        return [*super()._copies_of(entry), *self._snapshots[self._position(entry.weight)]]

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        checks.integer("window", self.window, minimum=1)
        checks.integer("period", self.period, minimum=1)
        if name == "window":
            self._refuse_after_build(name)

    def _take_snapshot(self, entries: list[Average]) -> None:
        taken = native.read(self._taken) + 1
        newest = (taken - 1) % self.window
        for entry in entries:
            weight, snapshots = entry.read_weight(), self._snapshots[self._position(entry.weight)]
            # Summing differences keeps the mean of equal snapshots exact.
            differences = native.zeros_like(weight)
            for place, snapshot in enumerate(snapshots):
                value = native.where(newest == place, weight, native.read(snapshot))
                native.write(snapshot, value)
                differences = differences + native.where(taken > place, value - weight, 0.0)
            count = native.tensor(native.minimum(taken, self.window), entry.dtype)
            native.write(entry.average, weight + differences / count)
        native.write(self._taken, taken)
