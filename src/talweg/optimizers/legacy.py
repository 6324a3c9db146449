"""Keras 2's legacy optimizers, on which the Model Garden and TensorFlow Addons were built."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer
from talweg.engine.options import LearningRate
from talweg.optimizers.adagrad import Adagrad
from talweg.optimizers.adam import Adam
from talweg.optimizers.rmsprop import RMSprop
from talweg.optimizers.sgd import SGD


class LegacyRule(RuleOptimizer):
    """Listed after an algorithm's class, adds the options of the legacy base class.

    `lr` stands for `learning_rate`. `decay` divides the rate by `1 + decay * updates`.
    `clipvalue` may come with a clip by norm, and goes first.
    """

    def __init__(self, learning_rate: LearningRate, decay: float = 0.0, **options: Any) -> None:
        clipvalue = options.pop("clipvalue", None)
        super().__init__(options.pop("lr", learning_rate), **options)
        self.decay = checks.non_negative("decay", decay)
        self.clipvalue = None if clipvalue is None else checks.positive("clipvalue", clipvalue)

    lr = RuleOptimizer.learning_rate

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """A variable's piece of state; "m", "v" and "vhat" are the legacy names of the moments."""
        slots = self._parameters[self._position(variable)].slots
        name = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}.get(name, name)
        return slots[checks.choice("name", name, list(slots))]

    def step_rate(self, rate: Tensor, updates: Tensor) -> Tensor:
        return rate / (1 + self.decay * updates) if self.decay else rate


@register
class LegacySGD(SGD, LegacyRule):
    """`SGD` with the legacy options."""


@register
class LegacyAdam(Adam, LegacyRule):
    """`Adam` with the legacy options."""


@register
class LegacyRMSprop(RMSprop, LegacyRule):
    """`RMSprop` whose epsilon stands outside the root, unless there is momentum."""

    def root(self, squares: Tensor) -> Tensor:
        return super().root(squares) if self.momentum else native.sqrt(squares) + self.epsilon


@register
class LegacyAdagrad(Adagrad, LegacyRule):
    """`Adagrad` whose epsilon stands outside the root."""

    def root(self, squares: Tensor) -> Tensor:
        return native.sqrt(squares) + self.epsilon
