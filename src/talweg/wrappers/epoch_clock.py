"""Schedules by epoch, for any optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from talweg._core.serialization import register
from talweg.engine.base import Pairs
from talweg.engine.epochs import EpochCounting
from talweg.engine.options import LearningRate
from talweg.wrappers.base import OptimizerWrapper, find, unwrapped


@register
class EpochClock(EpochCounting, OptimizerWrapper):
    """Makes the inner optimizer's schedule see epochs, while bias correction counts steps.

    Args:
        optimizer: Any Keras optimizer, or its name.
        steps_per_epoch: The real updates in an epoch. If None, `callbacks.AdvanceEpoch` or
            `finish_epoch()` moves the clock.
    """

    def __init__(
        self, optimizer: Any, steps_per_epoch: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        if find(self.inner_optimizer, EpochCounting) is not None:
            raise ValueError(f"The optimizer already has an epoch clock. Received: {optimizer!r}")
        self.start_counting(steps_per_epoch)

    def _seeing_epochs(self) -> Any:
        *_, scheduled = unwrapped(self)
        return self.seeing_epochs(scheduled)

    @contextmanager
    def rate_scope(self) -> Iterator[None]:
        with self._seeing_epochs(), super().rate_scope():
            yield

    def set_learning_rate(self, value: LearningRate) -> None:
        with nullcontext() if callable(value) else self._seeing_epochs():
            super().set_learning_rate(value)

    def apply_pairs(self, pairs: Pairs) -> None:
        self.count_update(self.apply_inner(pairs))
