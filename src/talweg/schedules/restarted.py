"""A schedule that a warm start has begun again, while the optimizer's count goes on."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.schedules.combinators import Around, InnerRuns


@register
class Restarted(Around):
    """`schedule(max(step - start, 0))`. Unlike an `Offset`, it is state, and not the script's."""

    def __init__(self, schedule: Any, start: int) -> None:
        self.schedule, self.start = schedule, checks.integer("start", start)

    def __call__(self, step: Any) -> Tensor:
        # In the count's own integers, of which a float32 would lose the last digits.
        since = native.tensor(step) - self.start
        return self.schedule(native.maximum(since, native.zeros_like(since)))

    def _inner_runs(self, start: int, end: int) -> InnerRuns:
        return [(self.schedule, max(start - self.start, 0), end - self.start)]


def as_given(setting: Any) -> Any:
    return setting.schedule if isinstance(setting, Restarted) else setting
