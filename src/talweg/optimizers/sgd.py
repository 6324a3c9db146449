"""Stochastic gradient descent."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.idling import faded, sum_of_powers


@register
class SGD(RuleOptimizer):
    """Gradient descent with optional momentum, with the numbers of `keras.optimizers.SGD`.

    It keeps at most one number for each weight, and is the usual baseline for convolutional
    networks. For a weight `w` with the gradient `g` and the velocity `u`, an update is:

        u = momentum * u - lr * g
        w += u                          # with `nesterov`: w += momentum * u - lr * g

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        momentum: The share of `u` that is kept at each update, in [0, 1]. With 0, the optimizer
            keeps no state.
        nesterov: Whether to look one momentum step ahead.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.SGD(0.1, momentum=0.5)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.25 2.  ]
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

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        if not state:
            return None, {}
        velocity = state["momentum"]
        change = velocity * sum_of_powers(self.momentum, steps)
        new = {"momentum": faded(velocity, self.momentum, steps)}
        return self.momentum * change if self.nesterov else change, new
