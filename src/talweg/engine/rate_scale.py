"""Setting the rate of an optimizer that follows a schedule, as `ReduceLROnPlateau` does."""

from collections.abc import Callable
from typing import Any

import keras

from talweg._core import checks, keras_private
from talweg.backend import Tensor, Variable, native
from talweg.engine.storage import NamedState


def schedule_of(optimizer: Any) -> Any:
    """The optimizer's `LearningRateSchedule`, or None."""
    source = keras_private.learning_rate_source(optimizer)
    return source if isinstance(source, keras.optimizers.schedules.LearningRateSchedule) else None


class ScheduleView(keras.optimizers.schedules.LearningRateSchedule):
    """Stands in for a schedule during one call; never saved."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def __call__(self, step: Tensor) -> Tensor:
        return self.function(step)


class RateScale:
    """A factor on a schedule. It is a variable, so that compiled steps see it change."""

    def __init__(self) -> None:
        self.variable: Variable | None = None

    def build(self, optimizer: Any) -> None:
        self.variable = optimizer.add_variable((), "ones", name="rate_scale")

    def times(self, rate: Tensor) -> Tensor:
        if self.variable is None:
            return rate
        return native.tensor(rate, self.variable.dtype) * native.read(self.variable)

    def set(self, value: Any, scheduled_rate: Callable[[], Tensor]) -> bool:
        """Make `value` the current rate; false if the optimizer's own setter has to take it."""
        if self.variable is None:
            return False
        if callable(value):
            self.variable.assign(1.0)
            return False
        wanted = checks.non_negative("learning_rate", float(keras.ops.convert_to_numpy(value)))
        scheduled = float(scheduled_rate())
        if scheduled == 0:
            checks.reject("learning_rate", value, "left alone while the schedule gives 0")
        self.variable.assign(wanted / scheduled)
        return True

    def named_state(self) -> NamedState:
        if self.variable is None or self.variable.numpy() == 1:
            return {}
        return {"rate_scale": self.variable.numpy()}

    def load_named_state(self, state: NamedState) -> None:
        if self.variable is not None:
            self.variable.assign(state.get("rate_scale", 1.0))
