"""A count of epochs that an optimizer's schedule sees in place of its steps."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from talweg._core import checks, keras_private
from talweg.backend import Variable, native
from talweg.engine import rule
from talweg.engine.base import RowAwareOptimizer
from talweg.engine.rate_scale import ScheduleView, schedule_of


class EpochCounting(RowAwareOptimizer):
    """What `EpochClock` and `EpochAdam` share."""

    def start_counting(self, steps_per_epoch: int | None) -> None:
        if steps_per_epoch is not None:
            steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, minimum=1)
        self.steps_per_epoch = steps_per_epoch
        self._epochs = self.add_counter("epochs")
        self._was_driven = False

    @property
    def epochs(self) -> Variable:
        """The number of finished epochs. It can be set, and is saved with the model."""
        return self._epochs

    @epochs.setter
    def epochs(self, value: Any) -> None:
        is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
        number = keras.ops.convert_to_numpy(value).tolist() if is_tensor else value
        self._epochs.assign(checks.integer("epochs", number))

    def finish_epoch(self) -> None:
        """Move the schedule on by one epoch."""
        self._epochs.assign(self._epochs + 1)
        self._was_driven = True

    def seeing_epochs(self, scheduled: Any) -> AbstractContextManager[None]:
        """A scope in which the schedule of the optimizer `scheduled` is given `epochs`."""
        schedule = schedule_of(scheduled)
        if schedule is None:
            return nullcontext()
        view = ScheduleView(lambda _: rule.scheduled(schedule, native.read_counter(self._epochs)))
        return keras_private.schedule_replaced(scheduled, view)

    def count_update(self, iterations_before: Any) -> None:
        """With `steps_per_epoch`, finish the epoch if the step just taken ended one."""
        if self.steps_per_epoch:
            finished = self._update_count() // self.steps_per_epoch
            passed = finished - iterations_before // self.steps_per_epoch
            epochs = native.read_counter(self._epochs)
            native.write_counter(self._epochs, epochs + native.cast_like(passed, epochs))

    def end_fit(self, variables: list[Variable]) -> None:
        super().end_fit(variables)
        moved = int(self._epochs.numpy()) > 0 if self.steps_per_epoch else self._was_driven
        self._was_driven = False
        if not moved:
            self._notices.warn(
                f"The epoch clock of {self.name!r} did not move during `fit`, so its schedule "
                f"stood at epoch {int(self._epochs.numpy())}. Pass `fit` the callback "
                "`talweg.callbacks.AdvanceEpoch()`, or set the right `steps_per_epoch`."
            )
