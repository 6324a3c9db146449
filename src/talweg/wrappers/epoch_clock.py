"""Schedules by epoch, for any optimizer."""

from typing import Any

from talweg._core.serialization import register
from talweg.engine.epochs import EpochCounting
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.nesting import find


@register
class EpochClock(EpochCounting, OptimizerWrapper):
    """Makes the inner optimizer's schedule see epochs, while bias correction counts steps.

    Args:
        optimizer: Any Keras optimizer, or its name.
        steps_per_epoch: The real updates in an epoch. If None, `callbacks.AdvanceEpoch` or
            `finish_epoch()` moves the clock.
    """

    _reads_gradients = False

    def __init__(
        self, optimizer: Any, steps_per_epoch: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        if find(self.inner_optimizer, EpochCounting) is not None:
            raise ValueError(f"The optimizer already has an epoch clock. Received: {optimizer!r}")
        self.start_counting(steps_per_epoch)
