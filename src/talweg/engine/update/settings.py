"""All that a rule's stage knows of its optimizer's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from talweg.backend import Variable
from talweg.engine.rule import Rule
from talweg.engine.update.plans import Snapshot


class Ema(NamedTuple):
    """The options that go with Keras's `use_ema`."""

    momentum: float
    overwrite_frequency: int | None


@dataclass(frozen=True)
class Settings:
    """The optimizer hands over new ones whenever a setting is assigned.

    Attributes:
        needs_sums: Whether anything reads a table's gradient before the rule does.
        keeps_stray_rows: See `RuleOptimizer`.
        position: The place among the weights of a variable that stands for one of them.
        may_have_scaler: Whether a loss scaler has ever wrapped the optimizer.
        snapshot: The key of the stage's plans.
    """

    rule: Rule
    weight_decay: Any
    lazy: bool | str
    cautious: bool
    jit_compile: bool | str
    ema: Ema | None
    loss_scale_factor: float | None
    accumulation_steps: int | None
    needs_sums: bool
    keeps_stray_rows: Callable[[Variable], bool]
    position: Callable[[Variable], int]
    may_have_scaler: bool
    snapshot: Snapshot
