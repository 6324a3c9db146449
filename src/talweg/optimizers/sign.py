"""PowerSign and AddSign, which scale a gradient by its sign's agreement with its average."""

import math
from collections.abc import Callable
from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.chain.rate import scheduled
from talweg.engine.options import LearningRate
from talweg.optimizers.idling import faded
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

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        return None, {"momentum": faded(state["momentum"], self.beta, steps)}


@register
class PowerSign(SignOptimizer):
    """PowerSign, which scales the gradient by whether it agrees with its moving average.

    It is gradient descent with longer steps where the two have the same sign, and shorter ones
    elsewhere. It keeps half as much state as Adam. For a weight `w` with the gradient `g`, let `m`
    be the moving average of `g`. An update is:

        w -= lr * alpha ** (d * sign(g) * sign(m)) * g

    The paper is Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        alpha: The base of the power, above 0.
        beta: The share of `m` that is kept at each update, in [0, 1).
        sign_decay: A schedule that gives `d` from the number of updates so far. With None, `d` is
            1.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.PowerSign(0.1, alpha=2.0)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.4 1.8]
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
    """AddSign, which scales the gradient by whether it agrees with its moving average.

    It is gradient descent with longer steps where the two have the same sign, and shorter ones
    elsewhere. It keeps half as much state as Adam. For a weight `w` with the gradient `g`, let `m`
    be the moving average of `g`. An update is:

        w -= lr * (alpha + d * sign(g) * sign(m)) * g

    The paper is Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        alpha: The factor on the gradient before the agreement is added, 0 or more.
        beta: The share of `m` that is kept at each update, in [0, 1).
        sign_decay: A schedule that gives `d` from the number of updates so far. With None, `d` is
            1.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.AddSign(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.4 1.8]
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
    """`PowerSign` with `lazy=True` as its default.

    Use it for a model with large embedding tables. An update changes only the rows of a table that
    the batch has touched, and only their state, so its cost does not grow with the table. All other
    variables are updated as by `PowerSign`.

    For a weight `w` with the gradient `g`, let `m` be the moving average of `g`. An update is:

        w -= lr * alpha ** (d * sign(g) * sign(m)) * g

    The paper is Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        alpha: The base of the power, above 0.
        beta: The share of `m` that is kept at each update, in [0, 1).
        sign_decay: A schedule that gives `d` from the number of updates so far. With None, `d` is
            1.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.LazyPowerSign(0.1, alpha=2.0)
        >>> optimizer.apply([talweg.Rows([1], [[3.0]])], [table])
        >>> print(table.numpy()[:, 0].round(3))
        [1.  0.4]
    """

    lazy_by_default = True


@register
class LazyAddSign(AddSign):
    """`AddSign` with `lazy=True` as its default.

    Use it for a model with large embedding tables. An update changes only the rows of a table that
    the batch has touched, and only their state, so its cost does not grow with the table. All other
    variables are updated as by `AddSign`.

    For a weight `w` with the gradient `g`, let `m` be the moving average of `g`. An update is:

        w -= lr * (alpha + d * sign(g) * sign(m)) * g

    The paper is Bello et al., "Neural Optimizer Search with Reinforcement Learning" (2017).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        alpha: The factor on the gradient before the agreement is added, 0 or more.
        beta: The share of `m` that is kept at each update, in [0, 1).
        sign_decay: A schedule that gives `d` from the number of updates so far. With None, `d` is
            1.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.LazyAddSign(0.1)
        >>> optimizer.apply([talweg.Rows([1], [[3.0]])], [table])
        >>> print(table.numpy()[:, 0].round(3))
        [1.  0.4]
    """

    lazy_by_default = True
