"""What a rule gets to know about the current update."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from talweg.backend import Tensor, native

State: TypeAlias = dict[str, Tensor]
Traits: TypeAlias = dict[str, Any]

DECAY_SHARE = "decay_share"
"""In `Step.shared`, if there is weight decay: what `Rule.decay_share` gave."""

WEIGHT_DECAY = "weight_decay"
"""In `Step.shared` instead, if that was None: the current `weight_decay`."""

RATE_SCALE = "group_rate_scale"
"""In `Step.shared`, if the optimizer has groups: the `rate_scale` of the variable at hand."""

FINAL_SCALE = "group_final_scale"
"""The same again, for a rule that needs whole tensors, and so has its final step scaled."""

CLOCK, DECAY_BEFORE, DECAY_AFTER = TABLE_TOTALS = (
    "catch_up_clock",
    "catch_up_decay_before",
    "catch_up_decay_after",
)
"""In `Step.shared`, for a table that catches up; see `state/debts.py`."""

ENGINES_NAMES = frozenset({DECAY_SHARE, WEIGHT_DECAY, RATE_SCALE, FINAL_SCALE, *TABLE_TOTALS})


@dataclass(frozen=True)
class Step:
    """What a rule is told about the current real update.

    The engine creates it, and passes it to `rule` and `prepare`. Its numbers are scalars in the
    dtype of the rule's tensors, except for `updates`.

    Args:
        learning_rate: The current rate.
        number: The number of this update, which papers call `t`. The first has the number 1.
        updates: The number of updates before this one, as an integer, which is what schedules take.
            On torch it is on the host, so `native.choose` on it does not wait for a device.
        shared: What the optimizer's `prepare` returned for this update.
        traits: What the optimizer's `traits` returned for the variable at hand.

    Example:
        >>> rate, number, updates = keras.ops.array(0.1), keras.ops.array(2.0), keras.ops.array(1)
        >>> step = talweg.engine.Step(rate, number, updates)
        >>> round(float(step.bias_correction(0.9)), 3)
        0.19
    """

    learning_rate: Tensor
    number: Tensor
    updates: Tensor
    shared: State = field(default_factory=dict)
    traits: Traits = field(default_factory=dict)

    @property
    def decays(self) -> bool:
        """Whether the variable at hand takes weight decay."""
        return bool(self.traits.get("decays", True))

    def with_decay(self, direction: Tensor, weight: Tensor) -> Tensor:
        """Return `direction + weight_decay * weight`, for a rule whose `decay_share` is None.

        Args:
            direction: The rule's direction. It is returned as it is if the variable takes no decay.
            weight: The weight that the rule was given.
        """
        if self.decays and WEIGHT_DECAY in self.shared:
            return direction + self.shared[WEIGHT_DECAY] * weight
        return direction

    def bias_correction(self, beta: float | Tensor) -> Tensor:
        """Return `1 - beta ** number`, without losing digits when `beta` is near 1.

        Args:
            beta: The decay of a moving average, in [0, 1), as a number or a scalar tensor.
        """
        if not isinstance(beta, numbers.Real):
            return -native.expm1(self.number * native.log1p(beta - 1))
        return -native.expm1(self.number * (math.log(beta) if beta else -math.inf))

    def astype(self, dtype: str) -> "Step":
        return Step(
            native.tensor(self.learning_rate, dtype),
            native.tensor(self.number, dtype),
            self.updates,
            {name: native.tensor(value, dtype) for name, value in self.shared.items()},
        )
