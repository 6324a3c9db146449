"""RectifiedAdam and AdaBelief, as in TensorFlow Addons."""

import math
from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate, checked_learning_rate
from talweg.engine.rule import Rule
from talweg.optimizers.idling import coasting, faded_moments, sum_of_powers
from talweg.optimizers.legacy import LegacyRule
from talweg.optimizers.moments import MomentOptimizer, moving_average


@register
class RectifiedAdam(MomentOptimizer, LegacyRule):
    """Rectified Adam, as in TensorFlow Addons.

    It takes plain momentum steps until the second moment has seen enough gradients, which does the
    work of a warm-up. For a weight `w` with the gradient `g`, let `m` and `v` be the moving
    averages of `g` and `g * g`, both corrected for their start at 0. Let `n` be the effective
    number of samples in `v`, and `N` the limit of `n`. An update is:

        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w -= lr * (r * m / (sqrt(v) + epsilon) if n >= sma_threshold else m)

    The paper is Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond" (2020).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of the corrected `v`.
        weight_decay: Each update begins with `w -= lr * weight_decay * w`. It is a number, a
            schedule, or a function without arguments.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        sma_threshold: The value of `n` from which the step is adaptive.
        total_steps: If it is above 0, the rate warms up and then falls over this many updates.
        warmup_proportion: The share of `total_steps` over which the rate rises from 0.
        min_lr: The rate falls linearly to this value over the rest of `total_steps`.
        name: The optimizer's name.
        torch_epsilon: Whether `epsilon` is added before the correction of `v`, as in torch's RAdam.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.RectifiedAdam(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.7 1.4]
    """

    rectify = True

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str | None = None,
        *,
        torch_epsilon: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon or 1e-7, name=name, **options)
        self.weight_decay = checked_learning_rate(weight_decay or 0.0, "weight_decay")
        self.amsgrad = checks.flag("amsgrad", amsgrad)
        self.sma_threshold = checks.non_negative("sma_threshold", sma_threshold)
        self.total_steps = checks.integer("total_steps", total_steps)
        self.warmup_proportion = checks.fraction("warmup_proportion", warmup_proportion)
        self.min_lr = checks.non_negative("min_lr", min_lr)
        self.torch_epsilon = checks.flag("torch_epsilon", torch_epsilon)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"velocity_hat": 0.0} if self.amsgrad else {})

    def step_rate(self, rate: Tensor, updates: Tensor) -> Tensor:
        rate, number = super().step_rate(rate, updates), updates + 1
        if not self.total_steps:
            return rate
        warmup = self.total_steps * self.warmup_proportion
        fallen = native.minimum((number - warmup) / max(self.total_steps - warmup, 1), 1.0)
        rising = rate * number / max(warmup, 1)
        return native.where(number <= warmup, rising, rate + (self.min_lr - rate) * fallen)

    def prepare(self, scalars: State, step: Step) -> State:
        rate = step.learning_rate / step.bias_correction(self.beta_1)
        correction = step.bias_correction(self.beta_2)
        shared = {"second": 1 / correction, "adaptive": rate, "plain": native.zeros_like(rate)}
        if self.torch_epsilon:
            shared["torch_epsilon"] = self.epsilon / native.sqrt(correction)
        if not self.rectify:
            return shared
        limit = 2 / (1 - self.beta_2) - 1
        samples = limit - 2 * step.number * (1 - correction) / correction
        at_limit = (limit - 4) * (limit - 2) / limit or math.inf
        trust = native.sqrt(native.maximum((samples - 4) * (samples - 2) / samples / at_limit, 0.0))
        is_adaptive = samples >= self.sma_threshold
        return shared | {
            "adaptive": native.where(is_adaptive, rate * trust, 0.0),
            "plain": native.where(is_adaptive, shared["plain"], rate),
        }

    def second_moment(self, velocity: Tensor, gradient: Tensor, momentum: Tensor) -> Tensor:
        return moving_average(velocity, gradient * gradient, self.beta_2)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        momentum = moving_average(state["momentum"], gradient, self.beta_1)
        velocity = self.second_moment(state["velocity"], gradient, momentum)
        new = {"momentum": momentum, "velocity": velocity}
        if self.amsgrad:
            velocity = new["velocity_hat"] = native.maximum(state["velocity_hat"], velocity)
        epsilon = step.shared.get("torch_epsilon", self.epsilon)
        spread = native.sqrt(velocity * step.shared["second"]) + epsilon
        return weight - momentum * (step.shared["adaptive"] / spread + step.shared["plain"]), new

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        root = native.sqrt(step.shared["second"])
        epsilon = step.shared.get("torch_epsilon", self.epsilon)
        adaptive = coasting(state, steps, self.beta_1, self.beta_2, epsilon / root) / root
        plain = state["momentum"] * sum_of_powers(self.beta_1, steps)
        change = step.shared["adaptive"] * adaptive + step.shared["plain"] * plain
        return -change, faded_moments(state, steps, self.beta_1, self.beta_2)


@register
class AdaBelief(RectifiedAdam):
    """AdaBelief, as in TensorFlow Addons.

    It is `RectifiedAdam` with longer steps where the gradient is close to its own average. For a
    weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `(g - m)**2`. The step uses both with a correction for their start at 0. Let `n` be the
    effective number of samples in `v`, and `N` the limit of `n`. An update is:

        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w -= lr * (r * m / (sqrt(v) + epsilon) if n >= sma_threshold else m)

    The paper is Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients" (2020).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of the corrected `v`, and also to `v`
            itself at each update.
        weight_decay: Each update begins with `w -= lr * weight_decay * w`. It is a number, a
            schedule, or a function without arguments.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        rectify: If it is false, every step is adaptive, and `r` is 1.
        sma_threshold: The value of `n` from which the step is adaptive.
        total_steps: If it is above 0, the rate warms up and then falls over this many updates.
        warmup_proportion: The share of `total_steps` over which the rate rises from 0.
        min_lr: The rate falls linearly to this value over the rest of `total_steps`.
        name: The optimizer's name.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.AdaBelief(0.1, rectify=False)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.889 1.111]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-14,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        rectify: bool = True,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        moments = (beta_1, beta_2, epsilon, weight_decay, amsgrad)
        schedule = (sma_threshold, total_steps, warmup_proportion, min_lr)
        super().__init__(learning_rate, *moments, *schedule, name, **options)
        self.rectify = checks.flag("rectify", rectify)

    @classmethod
    def _suggestion_for(cls, name: str) -> str | None:
        # torch has no AdaBelief whose `eps` could be meant.
        return "`epsilon`" if name == "eps" else super()._suggestion_for(name)

    def second_moment(self, velocity: Tensor, gradient: Tensor, momentum: Tensor) -> Tensor:
        return super().second_moment(velocity, gradient - momentum, momentum) + self.epsilon

    idle: Any = Rule.idle  # its second moment goes on growing with the first
