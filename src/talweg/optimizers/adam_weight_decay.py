"""The Model Garden's AdamW."""

from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.paths import path_matches
from talweg._core.serialization import register
from talweg.backend import Variable
from talweg.engine.chain import clipping
from talweg.engine.gradients import Gradient
from talweg.engine.options import LearningRate
from talweg.engine.step import Traits
from talweg.optimizers.adam import Adam
from talweg.optimizers.layerwise import DecayByPattern


@register
class AdamWeightDecay(Adam, DecayByPattern):
    """`AdamW` with the arguments of the TensorFlow Model Garden.

    Use it to follow a Model Garden recipe, such as BERT's. Unlike `AdamW`, it clips the gradients
    to a global norm of 1 by default. For a weight `w` with the gradient `g`, let `m` and `v` be the
    moving averages of `g` and `g * g`. Update number `t` is:

        w -= lr * weight_decay_rate * w
        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v`, which has no bias correction
            there.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        weight_decay_rate: The strength of the decay. It is another name for the option
            `weight_decay`.
        include_in_weight_decay: Regular expressions, which are searched in each variable's path. A
            variable that matches one decays, even if it is in the next list too. A variable that is
            in neither list also decays.
        exclude_from_weight_decay: Regular expressions, which are searched in each variable's path.
            A variable that matches one does not decay.
        gradient_clip_norm: The limit on the norm of all gradients together. It is applied before
            any other clipping. 0 or None turns it off. If it and another limit disagree so that
            yours has no effect, you get a warning.
        **options: `rowwise` and `torch_epsilon` as in `Adam`, and the shared options.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.AdamWeightDecay(0.1, weight_decay_rate=0.5)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.05]
    """

    gradient_clip_norm = 0.0  # while the base classes set the other limits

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
        self._compare_limits()

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        if name in (*clipping.KINDS, "gradient_clip_norm"):
            self._compare_limits()

    def _compare_limits(self) -> None:
        first = self.gradient_clip_norm
        for name in clipping.KINDS:
            limit = getattr(self, name)
            if first and limit and limit > first:
                self._notices.warn(
                    f"{name}={limit:g} has no effect: AdamWeightDecay, a config's `adamw`, first "
                    f"clips to the global norm gradient_clip_norm={first:g}, which is 1 by "
                    "default, as in the Model Garden. Set `gradient_clip_norm` to 0, or use AdamW, "
                    "a config's `talweg_adamw`."
                )
        if self.global_clipnorm and first and 1 != first > self.global_clipnorm:
            self._notices.warn(
                f"gradient_clip_norm={first:g} has no effect, as the gradients are then clipped to "
                f"global_clipnorm={self.global_clipnorm:g}. Give only one of the two."
            )

    def traits(self, variable: Variable) -> Traits:
        included = path_matches(variable, self.include_in_weight_decay)
        return super().traits(variable) | ({"decays": True} if included else {})

    def clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        if self.gradient_clip_norm:
            gradients = clipping.clip_by_global_norm(gradients, self.gradient_clip_norm)
        return super().clipped(gradients)
