"""What the algorithms with Adam's two moments share."""

from typing import ClassVar, Unpack

from talweg._core import checks
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate


def moving_average(average: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    return native.lerp(average, value, 1 - beta)


def updated_moments(state: State, gradient: Tensor, beta_1: Tensor, beta_2: Tensor) -> State:
    return {
        "momentum": moving_average(state["momentum"], gradient, beta_1),
        "velocity": moving_average(state["velocity"], gradient * gradient, beta_2),
    }


def corrections(step: Step, beta_1: float, beta_2: float) -> State:
    """The factors that take the bias out of the "first" and the "second" moment."""
    return {"first": 1 / step.bias_correction(beta_1), "second": 1 / step.bias_correction(beta_2)}


def corrected_rate(step: Step, beta_1: float, beta_2: float) -> Tensor:
    """The rate that makes up for the bias in `m / sqrt(v)`."""
    correction = native.sqrt(step.bias_correction(beta_2))
    return step.learning_rate * correction / step.bias_correction(beta_1)


def corrected_epsilon(step: Step, beta_2: float, epsilon: float) -> Tensor:
    """Beside the plain root of `v`, it acts as `epsilon` does beside the corrected one."""
    return epsilon * native.sqrt(step.bias_correction(beta_2))


class MomentOptimizer(RuleOptimizer):
    """Keeps moving averages of the gradient (`momentum`) and of its square (`velocity`)."""

    interleaved_slots: ClassVar[tuple[str, ...]] = ("momentum", "velocity")

    def __init__(
        self,
        learning_rate: LearningRate,
        beta_1: float,
        beta_2: float,
        epsilon: float,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = checks.below_one("beta_1", beta_1)
        self.beta_2 = checks.below_one("beta_2", beta_2)
        self.epsilon = checks.non_negative("epsilon", epsilon)

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0, "velocity": 0.0}
