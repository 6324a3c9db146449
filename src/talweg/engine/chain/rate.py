"""The one place that makes a learning rate: `source(clock) * scale`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from talweg._core import checks, keras_versions
from talweg._core.keras_hooks import keras_private
from talweg._core.outside_variables import followed
from talweg._core.variables import fetched
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import CompiledSettings
from talweg.engine.chain.context import Context
from talweg.engine.state.making import Maker
from talweg.engine.state.waiting import NamedState


def is_schedule(source: Any) -> bool:
    return isinstance(source, keras.optimizers.schedules.LearningRateSchedule)


def scheduled(schedule: Callable[[Tensor], Any], count: Tensor) -> Tensor:
    """A schedule's value. It is worked out where the count is, which on torch is the host."""
    with native.on_device_of(count):
        value = followed(schedule, count)
    return native.placed(value)


def current_value(setting: Any, updates: Tensor, dtype: str) -> Tensor:
    """Of a number, a schedule, or a function without arguments."""
    if is_schedule(setting):
        setting = scheduled(setting, updates)
    return native.tensor(followed(setting) if callable(setting) else setting, dtype)


def as_float(value: Any) -> float:
    return float(fetched(value))


class Rate:
    """The rate of one optimizer that updates weights itself.

    Its source is what Keras keeps: a variable, a schedule or a function. Setting a number assigns
    the variable, and scales the other two.

    Args:
        name: That of the optimizer.
        count: Gives what a schedule sees, unless the context has a clock.
        settings: Carries the scale into compiled steps, where no variable does.
    """

    def __init__(
        self,
        name: str,
        stored: keras_private.StoredRate,
        count: Callable[[], Tensor],
        settings: CompiledSettings,
    ) -> None:
        self.name, self._stored, self._count = name, stored, count
        self.counter, self._settings = stored.counter, settings
        self._scale = 1.0
        self.scale_variable: Variable | None = None
        self.level_before_zero: float | None = None

    @property
    def source(self) -> Any:
        return self._stored.source()

    @property
    def is_constant(self) -> bool:
        return isinstance(self.source, keras.Variable)

    def add_scale_variable(self, maker: Maker) -> None:
        if is_schedule(self.source):
            initializer = keras.initializers.Constant(self._scale)
            self.scale_variable = maker.add_variable((), initializer, name="rate_scale")

    @property
    def differs_from_source(self) -> bool:
        return is_schedule(self.source) or self._scale != 1

    def at(self, context: Context) -> Tensor:
        """A plain constant rate is given as its variable, as in Keras."""
        rate = self._unscaled(context)
        if self.is_constant or (scale := self._read_scale()) is None:
            return rate
        return native.tensor(rate, keras.backend.standardize_dtype(scale.dtype)) * scale

    def _unscaled(self, context: Context) -> Tensor:
        if self.is_constant:
            return self._stored.value()
        if not is_schedule(self.source):
            return followed(self._stored.value)
        return scheduled(self.source, self._count() if context.clock is None else context.clock)

    def _read_scale(self) -> Tensor | None:
        if self.scale_variable is not None:
            return native.read(self.scale_variable)
        if self._scale == 1 and not is_schedule(self.source):
            return None
        return self._settings.number("rate_scale", self._scale, keras.config.floatx())

    def set(self, value: Any, context: Context) -> None:
        """Make `value` the source if it is a schedule or function, and else the current rate."""
        keras_versions.take_back_from_fit(self._stored.counter)
        if callable(value):
            self._set_scale(1.0)
            self.replace(value)
        elif self.is_constant:
            self._stored.replace(value)
        else:
            wanted = checks.non_negative("learning_rate", as_float(value))
            if unscaled := as_float(self._unscaled(context)):
                self._set_scale(wanted / unscaled)
            elif wanted:
                checks.reject("learning_rate", value, "left alone while the schedule gives 0")

    def replace(self, source: Callable[..., Any]) -> None:
        """Keeps the scale."""
        self._stored.replace(source)
        self._settings.change("learning_rate", source)

    @property
    def level(self) -> float:
        """The one number that can be set: a constant rate, or else the scale."""
        return as_float(self._stored.value()) if self.is_constant else self.scale

    @level.setter
    def level(self, value: float) -> None:
        if self.is_constant:
            self._stored.replace(value)
        else:
            self._set_scale(value)

    @property
    def scale(self) -> float:
        return self._scale if self.scale_variable is None else as_float(self.scale_variable)

    def _set_scale(self, scale: float) -> None:
        if self.scale_variable is not None:
            self.scale_variable.assign(scale)
        elif scale != self._scale:
            self._scale = scale
            self._settings.change("rate_scale", scale)

    def named_state(self) -> NamedState:
        state = {}
        if self.scale != 1:
            state["rate_scale"] = np.asarray(self.scale, keras.config.floatx())
        if self.level_before_zero is not None:
            state["level_before_zero"] = np.asarray(self.level_before_zero)
        return state

    def load_named_state(self, state: NamedState, default_scale: float = 1.0) -> None:
        self._set_scale(float(state.get("rate_scale", default_scale)))
        before = state.get("level_before_zero")
        self.level_before_zero = None if before is None else float(before)


def scale_together(rates: Sequence[Rate], value: Any, current: Callable[[], Tensor]) -> None:
    """Scale several rates alike, until `current()`, which is one of them, gives `value`.

    Their proportions outlast a rate of 0, with which a warm-up begins.
    """
    if callable(value):
        checks.reject("learning_rate", value, "a number; a schedule is set on each part itself")
    wanted = checks.non_negative("learning_rate", as_float(value))
    levels = [rate.level for rate in rates]
    if not wanted:
        if as_float(current()):
            for rate, level in zip(rates, levels, strict=True):
                rate.level, rate.level_before_zero = 0.0, level
        return
    for rate, level in zip(rates, levels, strict=True):
        if not level and rate.level_before_zero:
            rate.level = rate.level_before_zero
    now = as_float(current())
    for rate, level in zip(rates, levels, strict=True):
        rate.level = rate.level * wanted / now if now else level
    if not now:
        checks.reject("learning_rate", value, "set on each part itself while the rate is 0")
    for rate in rates:
        rate.level_before_zero = None
