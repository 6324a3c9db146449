"""Adam and AdamW with the epoch clock built in."""

from typing import Any

from talweg._core.serialization import register
from talweg.backend import Tensor
from talweg.engine.base import Pairs
from talweg.engine.epochs import EpochCounting
from talweg.engine.optimizer import RuleOptimizer
from talweg.engine.options import LearningRate
from talweg.optimizers.adam import Adam, AdamW


class EpochRuleOptimizer(EpochCounting, RuleOptimizer):
    """Listed before an algorithm's class, makes its schedule see epochs."""

    def __init__(
        self, *arguments: Any, steps_per_epoch: int | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.start_counting(steps_per_epoch)

    @property
    def learning_rate(self) -> Tensor:
        with self.seeing_epochs(self):
            return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        if callable(value):
            self.set_learning_rate(value)
            return
        with self.seeing_epochs(self):
            self.set_learning_rate(value)

    def apply_pairs(self, pairs: Pairs) -> None:
        before = self._update_count()
        super().apply_pairs(pairs)
        self.count_update(before)


@register
class EpochAdam(EpochRuleOptimizer, Adam):
    """`Adam` whose schedule sees epochs, as under `EpochClock`; it takes `steps_per_epoch` too."""


@register
class EpochAdamW(EpochRuleOptimizer, AdamW):
    """`AdamW` whose schedule sees epochs, as under `EpochClock`; it takes `steps_per_epoch` too."""
