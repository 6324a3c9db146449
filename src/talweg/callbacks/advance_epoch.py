"""Driving the epoch clock from `fit`."""

from typing import Any

import keras

from talweg.engine.building import build_optimizer
from talweg.engine.epochs import EpochCounting
from talweg.wrappers.nesting import find_all


class AdvanceEpoch(keras.callbacks.Callback):
    """Moves an epoch clock on after each epoch, wherever it sits among the wrappers.

    A `fit` with an `initial_epoch` sets the clock to that; one from epoch 0 goes on counting, as
    `iterations` does. A clock with `steps_per_epoch` moves by itself, and is not moved twice.
    """

    def _clocks(self) -> list[EpochCounting]:
        """One, or one for each part that has its own."""
        clocks = find_all(self.model.optimizer, EpochCounting)
        if not clocks:
            raise ValueError(
                "AdvanceEpoch needs an optimizer with an epoch clock, such as `EpochAdam` or "
                f"`EpochClock(optimizer)`. Received: {self.model.optimizer!r}"
            )
        return clocks

    def on_train_begin(self, logs: Any = None) -> None:
        self._clocks()
        self._is_first_epoch = True

    def get_state(self) -> None:
        """The clock is the optimizer's."""

    def set_state(self, state: None) -> None:
        self._is_first_epoch = False  # the clock has been restored, so it is not to be set

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._is_first_epoch and epoch > 0:
            build_optimizer(self.model)
            for clock in self._clocks():
                if not (clock.steps_per_epoch and keras.ops.convert_to_numpy(clock.iterations)):
                    clock.epochs = epoch
        self._is_first_epoch = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for clock in self._clocks():
            if not clock.steps_per_epoch:
                clock.finish_epoch()
