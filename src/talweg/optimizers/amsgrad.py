"""AMSGrad."""

from typing import Unpack

from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.moments import MomentOptimizer, updated_moments


@register
class AMSGrad(MomentOptimizer):
    """AMSGrad as Reddi et al. (2018) give it, without bias correction.

    With `m` and `v` the moving averages of `g` and `g * g`:

        v_hat = max(v_hat, v)
        w -= lr * m / (sqrt(v_hat) + epsilon)

    The arguments are `Adam`'s. `Adam(amsgrad=True)` is the variant with bias correction.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)

    def slots(self) -> dict[str, float]:
        return super().slots() | {"velocity_hat": 0.0}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        new = updated_moments(state, gradient, self.beta_1, self.beta_2)
        peak = new["velocity_hat"] = native.maximum(state["velocity_hat"], new["velocity"])
        change = step.learning_rate * new["momentum"] / (native.sqrt(peak) + self.epsilon)
        return weight - change, new


@register
class LazyAMSGrad(AMSGrad):
    """`AMSGrad` with `lazy=True`."""

    lazy_by_default = True
