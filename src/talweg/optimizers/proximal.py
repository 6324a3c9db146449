"""The algorithms of TensorFlow Addons that end each step with an L1 and L2 proximal step."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate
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
class ProximalAdagrad(ProximalRule):
    """Adagrad with a proximal step (Duchi and Singer, 2009), which can make weights exactly 0.

        a += g * g;  r = lr / sqrt(a);  w -= r * g
        w = sign(w) * max(abs(w) - r * l1, 0) / (1 + r * l2)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        initial_accumulator_value: Where `a` starts.
        **options: `lazy`, Keras's base options, and the legacy `lr` and `decay`.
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
    """Yogi (Zaheer et al., 2018): Adam whose `v` moves by additive steps.

        v += (1 - beta2) * sign(g * g - v) * g * g

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta1: The decay of the first moment, in [0, 1). With 0, none is stored.
        beta2: In [0, 1).
        epsilon: Added to the root of the uncorrected `v`.
        l1_regularization_strength: As in `ProximalAdagrad`, like the L2 strength.
        initial_accumulator_value: Where `v` starts.
        activation: "sign", or "tanh" for `tanh(10 * x)` in its place.
        **options: `lazy`, Keras's base options, and the legacy `lr` and `decay`.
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
