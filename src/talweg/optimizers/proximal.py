"""The algorithms of TensorFlow Addons that end each step with an L1 and L2 proximal step."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.accumulators import SummingRule
from talweg.optimizers.legacy import LegacyRule
from talweg.optimizers.moments import corrected_rate, moving_average


class ProximalRule(LegacyRule):
    def set_penalties(self, l1: float, l2: float, initial_accumulator_value: float) -> None:
        self.l1_regularization_strength = checks.non_negative("l1_regularization_strength", l1)
        self.l2_regularization_strength = checks.non_negative("l2_regularization_strength", l2)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )

    def proximal_step(self, weight: Tensor, direction: Tensor, rate: Tensor) -> Tensor:
        """`rate` is that of each entry."""
        weight = weight - rate * direction
        if l1 := self.l1_regularization_strength:
            weight = native.sign(weight) * native.maximum(native.absolute(weight) - l1 * rate, 0.0)
        if l2 := self.l2_regularization_strength:
            weight = weight / (1 + l2 * rate)
        return weight


@register
class ProximalAdagrad(SummingRule, ProximalRule):
    """Adagrad with a proximal step, as in TensorFlow Addons.

    Use it when an L1 penalty should make weights exactly 0. For a weight `w` with the gradient `g`,
    an update is:

        a += g * g
        r = lr / sqrt(a)
        w -= r * g
        w = sign(w) * max(abs(w) - r * l1, 0) / (1 + r * l2)

    The paper is Duchi and Singer, "Efficient Learning using Forward-Backward Splitting" (2009).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        initial_accumulator_value: The value at which `a` starts.
        l1_regularization_strength: `l1`, the penalty that can make weights exactly 0.
        l2_regularization_strength: `l2`, the penalty that shrinks all weights.
        name: The optimizer's name.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.ProximalAdagrad(0.5, 0.0, l1_regularization_strength=4)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0. 1.]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, name=name, **options)
        self.set_penalties(
            l1_regularization_strength, l2_regularization_strength, initial_accumulator_value
        )

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        accumulator = state["accumulator"] + gradient * gradient
        # An entry that has never had a gradient stays; Addons makes it NaN.
        rate = native.where(accumulator != 0, step.learning_rate / native.sqrt(accumulator), 0.0)
        return self.proximal_step(weight, gradient, rate), {"accumulator": accumulator}


@register
class Yogi(ProximalRule):
    """Yogi, as in TensorFlow Addons: Adam whose second moment moves by additive steps.

    After a run of small gradients, its steps grow more slowly than Adam's. It ends each update with
    the proximal step of `ProximalAdagrad`. For a weight `w` with the gradient `g`, let `m` be the
    moving average of `g`. Update number `t` is:

        v += (1 - beta2) * sign(g * g - v) * g * g
        r = lr * sqrt(1 - beta2**t) / (1 - beta1**t) / (sqrt(v) + epsilon)
        w -= r * m
        w = sign(w) * max(abs(w) - r * l1, 0) / (1 + r * l2)

    The paper is Zaheer et al., "Adaptive Methods for Nonconvex Optimization" (2018).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta1: The share of `m` that is kept at each update, in [0, 1). With 0, no `m` is stored.
        beta2: How slowly `v` moves, in [0, 1).
        epsilon: A small number that is added to the root of `v`, which has no bias correction
            there.
        l1_regularization_strength: `l1`, the penalty that can make weights exactly 0.
        l2_regularization_strength: `l2`, the penalty that shrinks all weights.
        initial_accumulator_value: The value at which `v` starts.
        activation: "sign", or "tanh" to update `v` with `tanh(10 * x)` in place of `sign(x)`.
        name: The optimizer's name.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Yogi(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.901 1.099]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-3,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        initial_accumulator_value: float = 1e-6,
        activation: str = "sign",
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, name=name, **options)
        self.beta1 = checks.below_one("beta1", beta1)
        self.beta2 = checks.below_one("beta2", beta2)
        self.epsilon = checks.non_negative("epsilon", epsilon)
        self.activation = checks.choice("activation", activation, ["sign", "tanh"])
        self.set_penalties(
            l1_regularization_strength, l2_regularization_strength, initial_accumulator_value
        )

    def slots(self) -> dict[str, float]:
        return {"velocity": self.initial_accumulator_value} | (
            {"momentum": 0} if self.beta1 else {}
        )

    def prepare(self, scalars: State, step: Step) -> State:
        return {"rate": corrected_rate(step, self.beta1, self.beta2)}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        square = gradient * gradient
        gap = square - state["velocity"]
        side = native.sign(gap) if self.activation == "sign" else native.tanh(10 * gap)
        new = {"velocity": state["velocity"] + (1 - self.beta2) * side * square}
        if self.beta1:
            gradient = new["momentum"] = moving_average(state["momentum"], gradient, self.beta1)
        rate = step.shared["rate"] / (native.sqrt(new["velocity"]) + self.epsilon)
        return self.proximal_step(weight, gradient, rate), new
