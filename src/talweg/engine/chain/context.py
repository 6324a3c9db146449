"""The values that go down the path of an update, and the one that comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from talweg.backend import Tensor, Variable

Pairs: TypeAlias = list[tuple[Any, Variable]]
"""Gradients, each with its variable."""


@dataclass(frozen=True, eq=False)
class SharedAverages:
    """Averages that may take in each new weight in the rule's own pass, while it is in the cache.

    Attributes:
        by_weight: The variables that hold the averages, by the `id` of their weights.
        share: From a dtype to the share of the new weight in each average.
        jit_compile: The pass is shared only with a rule that has the same setting.
    """

    by_weight: Mapping[int, Variable]
    share: Callable[[str], Tensor]
    jit_compile: bool | str


@dataclass(frozen=True)
class Context:
    """What the stages above have decided about this update.

    Attributes:
        clock: What learning-rate schedules are given; None for the optimizer's own count.
        rate_factor: Multiplies the learning rate; None for 1.
        averages: What the stage directly above would like to have updated in the same pass.
        frozen: The `id`s of the weights that are frozen. No stage reads or writes them.
        masks: By a weight's `id`, a scalar that is false if its gradient is only a placeholder.
        moves_all_rows: Whether a stage above writes to rows that no gradient has touched.
        outermost: The optimizer whose `apply` was called.
    """

    clock: Tensor | None = None
    rate_factor: Tensor | None = None
    averages: SharedAverages | None = None
    frozen: frozenset[int] = frozenset()
    masks: Mapping[int, Tensor] = field(default_factory=dict)
    moves_all_rows: bool = False
    outermost: Any = None


class Outcome(NamedTuple):
    """What a stage has done.

    Attributes:
        is_update: False for a micro-batch that was only accumulated, and for a skipped step. It is
            `True` itself where that is certain, and else a scalar tensor.
        written: The `id`s of the variables that a fused pass has written, shared averages too.
    """

    is_update: Any
    written: frozenset[int] = frozenset()
