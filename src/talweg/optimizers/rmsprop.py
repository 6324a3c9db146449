"""RMSprop."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.idling import faded, sum_of_powers
from talweg.optimizers.moments import moving_average


@register
class RMSprop(RuleOptimizer):
    """RMSprop, with the numbers of `keras.optimizers.RMSprop`.

    It divides each entry's step by the recent size of that entry's gradient. Without momentum it
    keeps half as much state as Adam. For a weight `w` with the gradient `g`, let `v` be the moving
    average of `g * g`. An update is:

        u = momentum * u + lr * g / sqrt(v + epsilon)
        w -= u

    It comes from Hinton's lectures on neural networks (2012).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        rho: The share of `v` that is kept at each update, in [0, 1].
        momentum: The share of `u` that is kept at each update, in [0, 1].
        epsilon: A small number that is added inside the root.
        centered: Whether to subtract the square of the moving average of `g` from `v`.
        torch_epsilon: Whether `epsilon` is added outside the root instead, as in torch.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.RMSprop(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.684 1.316]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *,
        torch_epsilon: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.rho = checks.fraction("rho", rho)
        self.momentum = checks.fraction("momentum", momentum)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.centered = checks.flag("centered", centered)
        self.torch_epsilon = checks.flag("torch_epsilon", torch_epsilon)

    def slots(self) -> dict[str, float]:
        needed = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return {name: 0.0 for name, is_needed in needed.items() if is_needed}

    def root(self, squares: Tensor) -> Tensor:
        if self.torch_epsilon:
            return native.sqrt(squares) + self.epsilon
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

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        new = {name: faded(state[name], self.rho, steps) for name in state if name != "momentum"}
        if "momentum" not in state:
            return None, new
        new["momentum"] = faded(state["momentum"], self.momentum, steps)
        return -state["momentum"] * sum_of_powers(self.momentum, steps), new
