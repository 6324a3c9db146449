"""Stochastic weight averaging."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.closed_form import ClosedFormAverage


def _snapshots_due(updates: Tensor, start: int, period: int) -> Tensor:
    return native.maximum(updates - start + period - 1, 0) // period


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

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        checks.integer("start_averaging", self.start_averaging)
        checks.integer("average_period", self.average_period, minimum=1)
        if self.built and name in ("start_averaging", "average_period"):
            # The snapshots taken so far keep their weight in the mean.
            start = old if name == "start_averaging" else self.start_averaging
            period = old if name == "average_period" else self.average_period
            shift = self._snapshots_due(self._now()) - _snapshots_due(self._now(), start, period)
            native.write(self._missed, native.read(self._missed) + shift)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        # Around an optimizer that has already trained, these were due but never taken.
        self._missed = self.add_counter("missed_snapshots")
        if not native.was_restored([self._missed]):
            native.write(self._missed, self._snapshots_due(self._now()))

    def _snapshots_due(self, updates: Tensor) -> Tensor:
        return _snapshots_due(updates, self.start_averaging, self.average_period)

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        due = self._snapshots_due(until)
        new = native.tensor(due - self._snapshots_due(since), dtype)
        taken = native.tensor(due - native.read(self._missed), dtype)
        return native.where(
            taken > 0, new / native.maximum(taken, 1.0), native.tensor(since < until, dtype)
        )
