"""`catch_up` in a rule's stage: counting an update for the tables that take part in it."""

from collections.abc import Mapping

from talweg.backend import Tensor, native
from talweg.engine.state import debts
from talweg.engine.step import DECAY_SHARE, RATE_SCALE, WEIGHT_DECAY
from talweg.engine.update.numbers import StepNumbers
from talweg.engine.update.parameter import Update


def with_totals(
    updates: list[Update], numbers: StepNumbers, masks: Mapping[int, Tensor], dtype: str
) -> list[Update]:
    """Advance the totals of the tables that catch up, and give their updates what rows need."""
    tables = [update.parameter for update in updates if update.parameter.debts]
    if not tables:
        return updates
    decays = [table.traits.get("decays", True) for table in tables]
    if WEIGHT_DECAY in numbers.names and any(decays):
        raise ValueError(
            "`catch_up` cannot tell how a rule decays whose `decay_share` gives None. Have that "
            "return the share, and leave the decay out of `rule`."
        )

    def vector(values: list[bool]) -> Tensor:
        return native.placed(native.constant(tuple(values), dtype), tables[0].variable)

    sets, moves = [table.set for table in tables], vector([True] * len(tables))
    if RATE_SCALE in numbers.names:
        moves = moves * native.cast_like(numbers.of_sets(RATE_SCALE, sets, dtype) != 0, moves)
    for table in tables:
        if (has_gradient := masks.get(id(table.variable))) is not None:
            is_other = vector([each is not table for each in tables])
            moves = moves * native.maximum(is_other, native.cast_like(has_gradient, moves))
    share = numbers.of_sets(DECAY_SHARE, sets, dtype) if DECAY_SHARE in numbers.names else 0.0
    stored = [table.debts.totals for table in tables if table.debts]
    by_table = dict(zip(tables, debts.advance(stored, moves, vector(decays) * share), strict=True))
    return [update._replace(totals=by_table.get(update.parameter)) for update in updates]
