"""Cyclical learning rates (Smith, 2017), with the arguments of TensorFlow Addons."""

from collections.abc import Callable

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.schedules.base import (
    Schedule,
    constant,
    linear,
)


class Cycle(Schedule):
    """A triangle wave from `initial_learning_rate`, up for `step_size` steps and down again.

    Its height is multiplied by `scale(x)`. With `scale_mode="cycle"`, `x` is the cycle's number,
    from 1; with "iterations" it is the step.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "cycle",
        name: str | None = None,
    ) -> None:
        self.initial_learning_rate = checks.non_negative(
            "initial_learning_rate", initial_learning_rate
        )
        self.maximal_learning_rate = checks.non_negative(
            "maximal_learning_rate", maximal_learning_rate
        )
        self.step_size = checks.positive("step_size", step_size)
        self.scale_mode = checks.choice("scale_mode", scale_mode, ["cycle", "iterations"])
        self.name = name or type(self).__name__

    def scale(self, x: Tensor) -> Tensor:
        return 1.0

    def value(self, step: Tensor) -> Tensor:
        cycle = native.floor(1 + step / (2 * self.step_size))
        height = native.maximum(1 - native.absolute(step / self.step_size - 2 * cycle + 1), 0.0)
        share = height * self.scale(cycle if self.scale_mode == "cycle" else step)
        return linear(self.initial_learning_rate, self.maximal_learning_rate, share)


@register
class TriangularCyclicalLearningRate(Cycle):
    """Every cycle has the same height."""


@register
class Triangular2CyclicalLearningRate(Cycle):
    """Each cycle has half the height of the one before."""

    def scale(self, x: Tensor) -> Tensor:
        return constant(0.5, x) ** (x - 1)


@register
class ExponentialCyclicalLearningRate(Cycle):
    """The height is scaled by `gamma ** x`."""

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "iterations",
        gamma: float = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(initial_learning_rate, maximal_learning_rate, step_size, scale_mode, name)
        self.gamma = checks.positive("gamma", gamma)

    def scale(self, x: Tensor) -> Tensor:
        return constant(self.gamma, x) ** x


@register
class CyclicalLearningRate(Cycle):
    """The height is scaled by `scale_fn(x)`; register that function with Keras to save it."""

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_fn: Callable[[Tensor], Tensor],
        scale_mode: str = "cycle",
        name: str | None = None,
    ) -> None:
        super().__init__(initial_learning_rate, maximal_learning_rate, step_size, scale_mode, name)
        if not callable(scale_fn):
            checks.reject("scale_fn", scale_fn, "a function")
        self.scale_fn = scale_fn

    def scale(self, x: Tensor) -> Tensor:
        return self.scale_fn(x)
