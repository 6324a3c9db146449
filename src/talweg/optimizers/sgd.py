"""Stochastic gradient descent."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate


@register
class SGD(RuleOptimizer):
    """Gradient descent with optional momentum, as `keras.optimizers.SGD`.

        u = momentum * u - lr * g
        w += u                          # Nesterov: w += momentum * u - lr * g

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        momentum: In [0, 1]. With 0 there is no state.
        nesterov: Whether to look one momentum step ahead.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum = checks.fraction("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0} if self.momentum else {}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        descent = step.learning_rate * gradient
        if not state:
            return weight - descent, state
        velocity = self.momentum * state["momentum"] - descent
        change = self.momentum * velocity - descent if self.nesterov else velocity
        return weight + change, {"momentum": velocity}
