"""LARS."""

from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor
from talweg.engine import State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.layerwise import LayerwiseRule


@register
class LARS(LayerwiseRule):
    """LARS (You et al., 2017), as in the Model Garden.

        g += weight_decay_rate * w
        u = momentum * u + lr * eeta * norm(w) / norm(g) * g
        w -= u

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        momentum: In [0, 1].
        weight_decay_rate: The same as the option `weight_decay`.
        eeta: The trust coefficient.
        nesterov: Whether to look one momentum step ahead.
        classic_momentum: If false, the rate and the ratio apply after the momentum.
        exclude_from_weight_decay: Regular expressions, searched in each variable's path.
        exclude_from_layer_adaptation: Those that get the plain rate; by default the list above.
        **options: Keras's base options, and the legacy `lr` and `decay`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.9,
        weight_decay_rate: float = 0.0,
        eeta: float = 0.001,
        nesterov: bool = False,
        classic_momentum: bool = True,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum = checks.fraction("momentum", momentum)
        self.eeta = checks.positive("eeta", eeta)
        self.nesterov = checks.flag("nesterov", nesterov)
        self.classic_momentum = checks.flag("classic_momentum", classic_momentum)
        self.set_decay(weight_decay_rate, exclude_from_weight_decay)
        self.exclude_from_layer_adaptation = checks.patterns(
            "exclude_from_layer_adaptation", exclude_from_layer_adaptation
        )

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        def adapted(direction: Tensor) -> Tensor:
            return self.adapted_rate(weight, direction, step, self.eeta) * direction

        push = self.with_decay(gradient, weight, step)
        push = adapted(push) if self.classic_momentum else push
        velocity = self.momentum * state["momentum"] + push
        change = self.momentum * velocity + push if self.nesterov else velocity
        change = change if self.classic_momentum else adapted(change)
        return weight - change, {"momentum": velocity}
