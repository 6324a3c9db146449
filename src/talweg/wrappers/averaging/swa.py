"""Stochastic weight averaging."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.closed_form import ClosedFormAverage


@register
class SWA(ClosedFormAverage):
    """The plain mean of periodic snapshots (Izmailov et al., 2018), as in Addons.

    Before the first snapshot, the average is the current weights.

    Args:
        optimizer: Any Keras optimizer, or its name.
        start_averaging: The first snapshot is taken after update `start_averaging + 1`.
        average_period: The number of updates between snapshots.
    """

    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.start_averaging = checks.integer("start_averaging", start_averaging)
        self.average_period = checks.integer("average_period", average_period, minimum=1)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        # Around an optimizer that has already trained, these were due but never taken.
        self._missed = self.add_counter("missed_snapshots")
        native.write(self._missed, self._snapshots_due(self._now()))

    def _snapshots_due(self, updates: Tensor) -> Tensor:
        period = self.average_period
        return native.maximum(updates - self.start_averaging + period - 1, 0) // period

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        due = self._snapshots_due(until)
        new = native.tensor(due - self._snapshots_due(since), dtype)
        taken = native.tensor(due - native.read(self._missed), dtype)
        return native.where(
            taken > 0, new / native.maximum(taken, 1.0), native.tensor(since < until, dtype)
        )
