"""PowerSign and AddSign, from Bello et al., "Neural Optimizer Search" (2017)."""

import math
from collections.abc import Callable
from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate
from talweg.engine.rate import scheduled
from talweg.optimizers.moments import moving_average

SignDecay = Callable[[Tensor], Tensor]


class SignOptimizer(RuleOptimizer):
    """Scales the gradient by whether it agrees in sign with its moving average."""

    def __init__(
        self,
        learning_rate: LearningRate,
        beta: float,
        sign_decay: SignDecay | None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta = checks.below_one("beta", beta)
        if sign_decay is not None and not callable(sign_decay):
            checks.reject("sign_decay", sign_decay, "None, or a schedule of the update count")
        self.sign_decay = sign_decay

    def gain(self, agreement: Tensor) -> Tensor:
        raise NotImplementedError

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def prepare(self, scalars: State, step: Step) -> State:
        if self.sign_decay is None:
            return {"decay": 1.0}
        return {"decay": scheduled(self.sign_decay, step.updates)}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        momentum = moving_average(state["momentum"], gradient, self.beta)
        agreement = step.shared["decay"] * native.sign(gradient) * native.sign(momentum)
        return weight - step.learning_rate * self.gain(agreement) * gradient, {"momentum": momentum}


@register
class PowerSign(SignOptimizer):
    """PowerSign. With `m` the moving average of `g`:

        w -= lr * alpha ** (d * sign(g) * sign(m)) * g

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        alpha: The base, above 0.
        beta: The decay of `m`, in [0, 1).
        sign_decay: A schedule that gives `d` from the number of updates so far; 1 if None.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        alpha: float = math.e,
        beta: float = 0.9,
        sign_decay: SignDecay | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta, sign_decay, **options)
        self.alpha = checks.positive("alpha", alpha)

    def gain(self, agreement: Tensor) -> Tensor:
        return native.exp(math.log(self.alpha) * agreement)


@register
class AddSign(SignOptimizer):
    """AddSign, with `PowerSign`'s arguments, and an `alpha` of 0 or more:

    w -= lr * (alpha + d * sign(g) * sign(m)) * g
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        alpha: float = 1.0,
        beta: float = 0.9,
        sign_decay: SignDecay | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta, sign_decay, **options)
        self.alpha = checks.non_negative("alpha", alpha)

    def gain(self, agreement: Tensor) -> Tensor:
        return self.alpha + agreement


@register
class LazyPowerSign(PowerSign):
    """`PowerSign` with `lazy=True`."""

    lazy_by_default = True


@register
class LazyAddSign(AddSign):
    """`AddSign` with `lazy=True`."""

    lazy_by_default = True
