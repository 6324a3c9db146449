"""Noticing that a phase trains at a rate of 0, as it does under a schedule that has run out."""

import math
from collections.abc import Iterator
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.notices import Notices
from talweg.engine.chain.rate import as_float, scheduled
from talweg.resuming.phases import Phase
from talweg.wrappers.clocks import schedules_of
from talweg.wrappers.nesting import innermost

_NEGLIGIBLE = 1e-5  # of a schedule's peak; `OneCycle` ends at 4e-6
_LAST_PART = 0.05  # of a phase, in which a schedule may well come down to 0
_FAR_AHEAD = 2**20  # steps


class SpentRates:
    """It warns only in a phase, whose schedules may have been meant for one run."""

    def __init__(self) -> None:
        self._notices = Notices()
        self._zero_at_first: list[Any] | None = None

    def before_batch(self, model: Any, phase: Phase, batches: int) -> None:
        """It looks once, when the callbacks have set the rates for this call's first batch."""
        if phase.name is not None and self._zero_at_first is None:
            self._zero_at_first = [rate for rate in _rates(model) if _is_zero(rate)]
            if not batches:
                self.after_epoch(model, phase, 0, 0)

    def after_epoch(self, model: Any, phase: Phase, epochs: int, batches: int) -> None:
        """The counts are those of the phase so far."""
        if phase.name is None:
            return
        rates = set(map(id, _rates(model)))  # a weight decay may end at 0
        for schedule, clock in schedules_of(model):
            done = epochs if clock.updates_per_step is None else batches
            count = clock.count_at(max(clock.position - math.ceil(done * _LAST_PART), 0))
            if id(schedule) in rates and _has_run_out(schedule, count):
                self._notices.warn(
                    f"The {phase} trains at a rate of about 0, as {type(schedule).__name__} has "
                    "run out. Make it long enough for all phases, or take one without a length, "
                    "such as `talweg.schedules.WarmupCosine(peak_rate, warmup=0.1)`, which the "
                    "callback `RunLength` lays out anew over each phase."
                )
        # A callback's warm-up may begin at 0, and its decay may end there.
        if batches and any(map(_is_zero, self._zero_at_first or ())):
            self._notices.warn(
                f"The {phase} has trained at a rate of 0. A phase goes on with the rate that "
                "the last has left. Edit `learning_rate` in the script, or set it in a callback."
            )


def _rates(model: Any) -> Iterator[Any]:
    for optimizer in optimizers_of(model).values():
        yield from map(keras_private.learning_rate_source, innermost(optimizer))


def _is_zero(rate: Any) -> bool:
    return isinstance(rate, keras.Variable) and not as_float(rate)


def _has_run_out(schedule: Any, count: int) -> bool:
    """It must stay down, unlike one that is about to warm up or to restart."""

    def rate_at(step: int) -> float:
        return as_float(scheduled(schedule, keras.ops.convert_to_tensor(step, "int32")))

    limit = _NEGLIGIBLE * max(map(rate_at, _doublings_up_to(count)))
    return all(rate_at(count + ahead) <= limit for ahead in _doublings_up_to(_FAR_AHEAD))


def _doublings_up_to(end: int) -> list[int]:
    return [0, *(2**power for power in range(end.bit_length()))]
