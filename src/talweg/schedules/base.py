"""The base of talweg's schedules."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import keras

from talweg._core import checks
from talweg._core.keywords import suggest_keywords, suggestion
from talweg._core.serialization import constructor_config, deserialized
from talweg.backend import Tensor, native


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A subclass keeps its arguments as attributes, and gives `value`."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        suggest_keywords(cls)

    @classmethod
    def _suggestion_for(cls, name: str) -> str | None:
        return suggestion(cls, name)

    def value(self, step: Tensor) -> Tensor:
        """The value after `step` updates; both are tensors of Keras's `floatx`, or wider."""
        raise NotImplementedError

    def __call__(self, step: Any) -> Tensor:
        dtype = "float64" if keras.config.floatx() == "float64" else "float32"
        with native.constants_in(dtype):
            return self.value(native.placed(native.tensor(step, dtype)))

    def get_config(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=Schedule)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**deserialized(config))


def constant(value: float, step: Tensor) -> Tensor:
    return native.zeros_like(step) + value


def evaluate(schedule: Any, step: Tensor) -> Tensor:
    """The value of a number or of any schedule, in the dtype of `step`."""
    if not callable(schedule):
        return constant(schedule, step)
    return native.cast_like(native.tensor(schedule(step)), step)


def progress(step: Tensor, start: float, length: float) -> Tensor:
    """From 0 at `start` to 1 at `start + length`, and flat outside."""
    if length == 0:
        return native.cast_like(step >= start, step)
    return native.minimum(native.maximum((step - start) / length, 0.0), 1.0)


def linear(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share


def cosine(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return end + (start - end) * (1 + native.cos(math.pi * share)) / 2


CURVES = {"linear": linear, "cosine": cosine}


def checked_schedule(name: str, value: Any) -> Any:
    return value if callable(value) else checks.non_negative(name, value)


def checked_boundaries(boundaries: Any, minimum: int = 0) -> list[int]:
    if not isinstance(boundaries, Sequence) or isinstance(boundaries, str):
        checks.reject("boundaries", boundaries, "a list of steps")
    steps = [checks.integer("boundaries", step, minimum) for step in boundaries]
    if any(later <= earlier for earlier, later in pairwise(steps)):
        checks.reject("boundaries", boundaries, "strictly increasing")
    return steps


def checked_list(name: str, values: Any, length: int) -> list[Any]:
    if not isinstance(values, Sequence) or len(values) != length:
        checks.reject(name, values, f"a list of {length}, to fit `boundaries`")
    return list(values)
