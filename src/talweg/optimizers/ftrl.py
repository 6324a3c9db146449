"""FTRL-Proximal."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.accumulators import SummingRule


@register
class Ftrl(SummingRule):
    """FTRL-Proximal, with the numbers of `keras.optimizers.Ftrl`.

    Use it for wide linear models, in which an L1 penalty should make most weights exactly 0. For a
    weight `w` with the gradient `g`, and with `p = -learning_rate_power`, an update is:

        z += g + 2 * l2_shrinkage * w - ((n + g * g)**p - n**p) / lr * w
        n += g * g
        w = (clip(z, -l1, l1) - z) / ((beta + n**p) / lr + 2 * l2)

    The weight is computed from the state. So a dense update takes every row that has had no
    gradient from its initial value to 0, while a lazy update leaves such a row alone. An update at
    the rate 0 changes nothing; in Keras it gives NaN.

    The paper is McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        learning_rate_power: How the rate falls as gradients add up, 0 or less. 0 gives a fixed
            rate.
        initial_accumulator_value: The value at which `n` starts.
        l1_regularization_strength: `l1`, the penalty that makes weights exactly 0.
        l2_regularization_strength: `l2`, which adds to the divisor.
        l2_shrinkage_regularization_strength: `l2_shrinkage`, a penalty on the size of the weight.
        beta: The paper's `beta`, which damps the first steps.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> wide = keras.Variable(np.zeros((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.Ftrl(0.5, initial_accumulator_value=0.0, lazy=True)
        >>> optimizer.apply([talweg.Rows([1], [[4.0]])], [wide])
        >>> wide.numpy().tolist()
        [[0.0], [-0.5]]
    """

    interleaved_slots = ("accumulator", "linear")

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.learning_rate_power = checks.non_positive("learning_rate_power", learning_rate_power)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.l1_regularization_strength = checks.non_negative(
            "l1_regularization_strength", l1_regularization_strength
        )
        self.l2_regularization_strength = checks.non_negative(
            "l2_regularization_strength", l2_regularization_strength
        )
        self.l2_shrinkage_regularization_strength = checks.non_negative(
            "l2_shrinkage_regularization_strength", l2_shrinkage_regularization_strength
        )
        self.beta = checks.non_negative("beta", beta)

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value, "linear": 0.0}

    def _powered(self, squares: Tensor) -> Tensor:
        power = -self.learning_rate_power
        return native.sqrt(squares) if power == 0.5 else squares**power

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        rate, l1 = step.learning_rate, self.l1_regularization_strength
        accumulator = state["accumulator"] + gradient * gradient
        powered = self._powered(accumulator)
        growth = (powered - self._powered(state["accumulator"])) / rate
        shrinkage = 2 * self.l2_shrinkage_regularization_strength
        linear = state["linear"] + (gradient + shrinkage * weight - growth * weight)
        curvature = (self.beta + powered) / rate + 2 * self.l2_regularization_strength
        moved = (native.sign(linear) * l1 - linear) / curvature
        moved = native.where(native.absolute(linear) <= l1, native.zeros_like(moved), moved)
        new, is_still = {"accumulator": accumulator, "linear": linear}, rate == 0
        return (
            native.where(is_still, weight, moved),
            {name: native.where(is_still, state[name], new[name]) for name in new},
        )
