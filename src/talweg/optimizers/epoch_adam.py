"""Adam and AdamW with the epoch clock built in."""

from typing import Any

from talweg._core.serialization import register
from talweg.engine.epochs import EpochCounting
from talweg.engine.optimizer import RuleOptimizer
from talweg.optimizers.adam import Adam, AdamW


class EpochRuleOptimizer(EpochCounting, RuleOptimizer):
    """Listed before an algorithm's class, makes its schedule see epochs."""

    def __init__(
        self, *arguments: Any, steps_per_epoch: int | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.start_counting(steps_per_epoch)


@register
class EpochAdam(EpochRuleOptimizer, Adam):
    """`Adam` whose schedule sees epochs, as under `EpochClock`; it takes `steps_per_epoch` too."""


@register
class EpochAdamW(EpochRuleOptimizer, AdamW):
    """`AdamW` whose schedule sees epochs, as under `EpochClock`; it takes `steps_per_epoch` too."""
