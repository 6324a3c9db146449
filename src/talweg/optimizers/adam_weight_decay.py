"""The Model Garden's AdamW."""

from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Variable
from talweg.engine import clipping
from talweg.engine.exclusions import path_matches
from talweg.engine.gradients import Gradient
from talweg.engine.options import LearningRate
from talweg.engine.step import Traits
from talweg.optimizers.adam import Adam
from talweg.optimizers.layerwise import DecayByPattern


@register
class AdamWeightDecay(Adam, DecayByPattern):
    """`AdamW` with the Model Garden's arguments. By default it clips to global norm 1.

    Args:
        weight_decay_rate: The same as the option `weight_decay`.
        include_in_weight_decay: Regular expressions, searched in each variable's path. They win
            over the next list; a variable that is in neither decays too.
        exclude_from_weight_decay: Those of the variables that do not decay.
        gradient_clip_norm: A global norm, applied before any other clipping; 0 for none.
        **options: `lazy`, Keras's base options, and the legacy `lr` and `decay`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay_rate: float = 0.0,
        include_in_weight_decay: Sequence[str] | None = None,
        exclude_from_weight_decay: Sequence[str] | None = None,
        gradient_clip_norm: float | None = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, **options)
        self.set_decay(weight_decay_rate, exclude_from_weight_decay)
        self.include_in_weight_decay = checks.patterns(
            "include_in_weight_decay", include_in_weight_decay
        )
        self.gradient_clip_norm = checks.non_negative(
            "gradient_clip_norm", 0.0 if gradient_clip_norm is None else gradient_clip_norm
        )

    def traits(self, variable: Variable) -> Traits:
        included = path_matches(variable, self.include_in_weight_decay)
        return super().traits(variable) | ({"decays": True} if included else {})

    def clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        if self.gradient_clip_norm:
            gradients = clipping.clip_by_global_norm(gradients, self.gradient_clip_norm)
        return super().clipped(gradients)
