"""Prodigy."""

import math
from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.moments import MomentOptimizer, corrected_rate, updated_moments


@register
class Prodigy(MomentOptimizer):
    """Prodigy, a variant of Adam that finds its own step size `d`.

    Use it when you cannot afford to search for a learning rate. For a weight `w` with the gradient
    `g` and the initial value `w0`, let `m` and `v` be the moving averages of `d * g` and of its
    square. Let `r` be the sum of `lr * d**2 * dot(g, w0 - w)`, and `s` the sum of `lr * d**2 * g`.
    Both sums fade by `beta_3` at each update. An update is:

        w -= lr * d * (m / (sqrt(v) + d * epsilon) + weight_decay * w)
        d = max(d, d_coef * r / sum(abs(s)))

    It needs sums over every entry of every weight, so it takes neither `lazy`, `cautious` nor
    `state_dtype`.

    The paper is Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner"
    (2024).

    Args:
        learning_rate: The factor `lr`. Leave it at 1, or give a schedule that decays from 1.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        beta_3: The share of `r` and `s` that is kept at each update, in [0, 1). None stands for
            `sqrt(beta_2)`.
        epsilon: A small number that is multiplied by `d` and added to the root of `v`.
        d0: The value at which `d` starts. From there it only grows.
        d_coef: A factor on the estimate of `d`. It is the one argument that is worth tuning.
        bias_correction: Whether `lr` is scaled by Adam's bias correction.
        safeguard_warmup: Whether to leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Prodigy(d0=0.01)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.968 1.032]
    """

    whole_tensor_need = "sums over every entry of every weight"

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta_3: float | None = None,
        epsilon: float = 1e-8,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        bias_correction: bool = False,
        safeguard_warmup: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)
        self.beta_3 = None if beta_3 is None else checks.below_one("beta_3", beta_3)
        self.d0 = checks.positive("d0", d0)
        self.d_coef = checks.positive("d_coef", d_coef)
        self.bias_correction = checks.flag("bias_correction", bias_correction)
        self.safeguard_warmup = checks.flag("safeguard_warmup", safeguard_warmup)

    @property
    def _fading(self) -> float:
        return math.sqrt(self.beta_2) if self.beta_3 is None else self.beta_3

    @property
    def d(self) -> float:
        """The step size found so far."""
        return self.d0 * (float(self._rule_stage.scalars["growth"].numpy()) if self.built else 1.0)

    def slots(self) -> dict[str, float]:
        # `drift` is `w0 - w`. Kept as a sum, it has the first steps, which float32 weights lose.
        return super().slots() | {"gradient_sum": 0.0, "drift": 0.0}

    def scalars(self) -> dict[str, float]:
        # `d` is stored, and the moments are scaled, in units of `d0`, to keep them within float32.
        return {"growth": 1.0, "progress": 0.0}

    def _coefficients(self, growth: Tensor, step: Step) -> State:
        rate = step.learning_rate
        if self.bias_correction:
            rate = corrected_rate(step, self.beta_1, self.beta_2)
        return {
            "scale": growth,
            "rate": rate * growth * self.d0,
            "progress_gain": rate * growth * growth,
            "sum_gain": growth * growth * (1.0 if self.safeguard_warmup else rate),
        }

    def _gradient_sum(self, state: State, gradient: Tensor, shared: State) -> Tensor:
        return self._fading * state["gradient_sum"] + shared["sum_gain"] * gradient

    def survey(self, gradient: Tensor, state: State, step: Step) -> State:
        summed = self._gradient_sum(
            state, gradient, self._coefficients(step.shared["growth"], step)
        )
        return {
            "agreement": native.total(gradient * state["drift"]),
            "mass": native.total(native.absolute(summed)),
        }

    def prepare(self, scalars: State, step: Step) -> State:
        shared, mass = self._coefficients(scalars["growth"], step), scalars["mass"]
        progress = (
            self._fading * scalars["progress"] + shared["progress_gain"] * scalars["agreement"]
        )
        estimate = native.where(mass > 0, self.d_coef / self.d0 * progress / mass, 0.0)
        return shared | {
            "progress": progress,
            "growth": native.maximum(scalars["growth"], estimate),
        }

    def decay_share(self, weight_decay: Tensor, step: Step) -> None:
        return None

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        shared = step.shared
        new = updated_moments(state, shared["scale"] * gradient, self.beta_1, self.beta_2)
        new["gradient_sum"] = self._gradient_sum(state, gradient, shared)
        direction = new["momentum"] / (
            native.sqrt(new["velocity"]) + shared["growth"] * self.epsilon
        )
        change = shared["rate"] * step.with_decay(direction, weight)
        return weight - change, new | {"drift": state["drift"] + change}
