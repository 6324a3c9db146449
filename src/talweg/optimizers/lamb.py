"""LAMB."""

from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.layerwise import LayerwiseRule
from talweg.optimizers.moments import MomentOptimizer, corrections, updated_moments


@register
class LAMB(MomentOptimizer, LayerwiseRule):
    """LAMB (You et al., 2020), as in the Model Garden.

    With `m` and `v` the bias-corrected moving averages of `g` and `g * g`:

        u = m / (sqrt(v) + epsilon) + weight_decay_rate * w
        w -= lr * norm(w) / norm(u) * u       # without the ratio if either norm is 0

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: The decay of `m`, in [0, 1).
        beta_2: The decay of `v`, in [0, 1).
        epsilon: Added to the root of the corrected `v`.
        weight_decay_rate: The same as the option `weight_decay`.
        exclude_from_weight_decay: Regular expressions, searched in each variable's path.
        exclude_from_layer_adaptation: Those that get no ratio; by default the list above.
        **options: Keras's base options, and the legacy `lr` and `decay`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay_rate: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)
        self.set_decay(weight_decay_rate, exclude_from_weight_decay)
        self.exclude_from_layer_adaptation = checks.patterns(
            "exclude_from_layer_adaptation", exclude_from_layer_adaptation
        )

    def prepare(self, scalars: State, step: Step) -> State:
        return corrections(step, self.beta_1, self.beta_2)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        new = updated_moments(state, gradient, self.beta_1, self.beta_2)
        spread = native.sqrt(new["velocity"] * step.shared["second"]) + self.epsilon
        direction = self.with_decay(new["momentum"] * step.shared["first"] / spread, weight, step)
        return weight - self.adapted_rate(weight, direction, step, 1.0) * direction, new
