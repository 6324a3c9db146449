"""Driving the epoch clock from `fit`."""

from typing import Any

import keras

from talweg.engine.building import build_optimizer
from talweg.engine.epochs import EpochCounting
from talweg.wrappers.base import find


class AdvanceEpoch(keras.callbacks.Callback):
    """Moves an epoch clock on after each epoch, wherever it sits among the wrappers.

    A `fit` with an `initial_epoch` sets the clock to that; one from epoch 0 goes on counting, as
    `iterations` does. A clock with `steps_per_epoch` moves by itself, and is not moved twice.
    """

    def _clock(self) -> EpochCounting:
        clock = find(self.model.optimizer, EpochCounting)
        if clock is None:
            raise ValueError(
                "AdvanceEpoch needs an optimizer with an epoch clock, such as `EpochAdam` or "
                f"`EpochClock(optimizer)`. Received: {self.model.optimizer!r}"
            )
        return clock

    def on_train_begin(self, logs: Any = None) -> None:
        self._clock()
        self._is_first_epoch = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._is_first_epoch and epoch > 0:
            clock = self._clock()
            build_optimizer(self.model)
            if not (clock.steps_per_epoch and keras.ops.convert_to_numpy(clock.iterations)):
                clock.epochs = epoch
        self._is_first_epoch = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._clock().steps_per_epoch:
            self._clock().finish_epoch()
