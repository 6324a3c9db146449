"""The values that go down the path of an update, and the one that comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from talweg.backend import Tensor, Variable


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
        averages: What the stage directly above would like to have updated in the same pass.
        frozen: The `id`s of the weights that are frozen. No stage reads or writes them.
        masks: By a weight's `id`, a scalar that is false if its gradient is only a placeholder.
        moves_all_rows: Whether a stage above writes to rows that no gradient has touched.
        has_scaler: Whether talweg's loss scaler is above.
        all_state: Lists the variables of the optimizer whose `apply` was called.
    """

    clock: Tensor | None = None
    averages: SharedAverages | None = None
    frozen: frozenset[int] = frozenset()
    masks: Mapping[int, Tensor] = field(default_factory=dict)
    moves_all_rows: bool = False
    has_scaler: bool = False
    all_state: Callable[[], list[Variable]] | None = None


NO_CONTEXT = Context()


class Outcome(NamedTuple):
    """What a stage has done.

    Attributes:
        is_update: False for a micro-batch that was only accumulated, and for a skipped step. It is
            `True` itself where that is certain, and else a scalar tensor.
        written: The `id`s of the variables that a fused pass has written, shared averages too.
    """

    is_update: Any
    written: frozenset[int] = frozenset()
