"""Nadam."""

import math
from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.idling import coasting, faded_moments
from talweg.optimizers.moments import MomentOptimizer, updated_moments


@register
class Nadam(MomentOptimizer):
    """Adam with Nesterov momentum.

    It looks one momentum step ahead, so it answers a change in the gradient sooner than Adam. For a
    weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and `g * g`. Let
    `P(t)` be the product of `mu(1)` to `mu(t)`. Update number `t` is:

        mu(t) = beta_1 * (1 - 0.5 * 0.96 ** (t * schedule_decay))
        d = (1 - mu(t)) * g / (1 - P(t)) + mu(t + 1) * m / (1 - P(t + 1))
        w -= lr * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    The paper is Dozat, "Incorporating Nesterov Momentum into Adam" (2016).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root.
        schedule_decay: How fast the momentum `mu` rises towards `beta_1`. None gives plain Nesterov
            Adam, which is `Adam`'s step with `beta_1 * m + (1 - beta_1) * g` in place of `m`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Nadam(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.894 1.106]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float | None = 0.004,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)
        if schedule_decay is not None:
            schedule_decay = checks.non_negative("schedule_decay", schedule_decay)
        self.schedule_decay = schedule_decay

    def scalars(self) -> dict[str, float]:
        return {} if self.schedule_decay is None else {"momentum_product": 1.0}

    def prepare(self, scalars: State, step: Step) -> State:
        root = native.sqrt(step.bias_correction(self.beta_2))
        rate = step.learning_rate * root
        if self.schedule_decay is None:
            rate = rate / step.bias_correction(self.beta_1)
            return {
                "gradient_rate": rate * (1 - self.beta_1),
                "momentum_rate": rate * self.beta_1,
                "epsilon": self.epsilon,
            }
        exponent = self.schedule_decay * math.log(0.96)
        current = self.beta_1 * (1 - 0.5 * native.exp(step.number * exponent))
        following = self.beta_1 * (1 - 0.5 * native.exp((step.number + 1) * exponent))
        product = scalars["momentum_product"] * current
        return {
            "momentum_product": product,
            "gradient_rate": rate * (1 - current) / (1 - product),
            "momentum_rate": rate * following / (1 - product * following),
            "epsilon": root * self.epsilon,
        }

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        new = updated_moments(state, gradient, self.beta_1, self.beta_2)
        shared = step.shared
        ahead = shared["gradient_rate"] * gradient + shared["momentum_rate"] * new["momentum"]
        return weight - ahead / (native.sqrt(new["velocity"]) + shared["epsilon"]), new

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        direction = coasting(state, steps, self.beta_1, self.beta_2, step.shared["epsilon"])
        new = faded_moments(state, steps, self.beta_1, self.beta_2)
        return -step.shared["momentum_rate"] * direction, new


@register
class LazyNadam(Nadam):
    """`Nadam` with `lazy=True` as its default.

    Use it for a model with large embedding tables. An update changes only the rows of a table that
    the batch has touched, and only their state, so its cost does not grow with the table. All other
    variables are updated as by `Nadam`.

    For a weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `g * g`. Let `P(t)` be the product of `mu(1)` to `mu(t)`. Update number `t` is:

        mu(t) = beta_1 * (1 - 0.5 * 0.96 ** (t * schedule_decay))
        d = (1 - mu(t)) * g / (1 - P(t)) + mu(t + 1) * m / (1 - P(t + 1))
        w -= lr * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    The paper is Dozat, "Incorporating Nesterov Momentum into Adam" (2016).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root.
        schedule_decay: How fast the momentum `mu` rises towards `beta_1`. None gives plain Nesterov
            Adam, which is `Adam`'s step with `beta_1 * m + (1 - beta_1) * g` in place of `m`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.LazyNadam(0.1)
        >>> optimizer.apply([talweg.Rows([1], [[3.0]])], [table])
        >>> print(table.numpy()[:, 0].round(3))
        [1.    0.894]
    """

    lazy_by_default = True
