"""RMSprop."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.moments import moving_average


@register
class RMSprop(RuleOptimizer):
    """RMSprop (Hinton, 2012), as `keras.optimizers.RMSprop`.

    With `v` the moving average of `g * g`:

        u = momentum * u + lr * g / sqrt(v + epsilon)
        w -= u

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        rho: The decay of `v`, in [0, 1].
        momentum: In [0, 1].
        epsilon: Added inside the root.
        centered: Whether to subtract the squared moving average of `g` from `v`.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.rho = checks.fraction("rho", rho)
        self.momentum = checks.fraction("momentum", momentum)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.centered = checks.flag("centered", centered)

    def slots(self) -> dict[str, float]:
        needed = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return {name: 0.0 for name, is_needed in needed.items() if is_needed}

    def root(self, squares: Tensor) -> Tensor:
        return native.sqrt(squares + self.epsilon)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        spread = moving_average(state["velocity"], gradient * gradient, self.rho)
        new = {"velocity": spread}
        if self.centered:
            mean = moving_average(state["average_gradient"], gradient, self.rho)
            new["average_gradient"] = mean
            # Under a steady gradient, rounding can take the variance below zero.
            spread = native.maximum(spread - mean * mean, 0.0)
        change = step.learning_rate * gradient / self.root(spread)
        if "momentum" in state:
            change = new["momentum"] = self.momentum * state["momentum"] + change
        return weight - change, new
