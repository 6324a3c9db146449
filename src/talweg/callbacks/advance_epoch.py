"""Driving the epoch clock from `fit`."""

from typing import Any

import keras

from talweg._core.building import build_optimizer
from talweg.engine.facade.epochs import EpochCounting
from talweg.wrappers.nesting import find_all


class AdvanceEpoch(keras.callbacks.Callback):
    """Moves the optimizer's epoch clock on by one after each epoch of `fit`.

    An optimizer with an epoch clock, such as `EpochAdam` or `EpochClock(optimizer)`, gives its
    schedule the number of finished epochs in place of the step. This callback finds the clock
    wherever it sits among the wrappers. It takes no arguments.

    A `fit` with an `initial_epoch` above 0 sets the clock to that epoch. A `fit` from epoch 0 lets
    the clock go on counting, as `iterations` does. A clock that was given `steps_per_epoch` moves
    by itself, and the callback does not move it a second time.

    Example:
        >>> schedule = talweg.schedules.ExponentialDecay(1.0, decay_steps=1, decay_rate=0.5)
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(talweg.optimizers.EpochAdam(schedule), "mse")
        >>> x, callbacks = np.ones((2, 1)), [talweg.callbacks.AdvanceEpoch()]
        >>> history = model.fit(x, x, batch_size=1, epochs=2, callbacks=callbacks, verbose=0)
        >>> int(model.optimizer.epochs), round(float(model.optimizer.learning_rate), 2)
        (2, 0.25)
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
        for clock in self._clocks():
            clock._was_driven = True  # a `fit` with no epoch left must not ask for this callback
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
