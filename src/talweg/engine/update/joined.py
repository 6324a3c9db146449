"""Running a rule once over the rows of all like tables, where no kernel takes them."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from talweg.backend import joiner, native
from talweg.backend.protocol import JoinedRows
from talweg.engine.gradients import TouchedRows, along_rows
from talweg.engine.step import TABLE_TOTALS
from talweg.engine.update.numbers import StepNumbers
from talweg.engine.update.parameter import Update
from talweg.engine.update.plans import Plans, frozen
from talweg.engine.update.rows import trace_of
from talweg.engine.update.settings import Settings


def run_joined(
    updates: list[Update], numbers: StepNumbers, settings: Settings, plans: Plans
) -> list[Update]:
    """Returns the other updates."""
    if joiner is None or settings.cautious:  # which counts entries over one table's rows
        return updates
    left, alike = [], defaultdict[Hashable, list[Update]](list)
    for update in updates:
        table, rows = update.parameter, update.gradient
        if type(rows) is TouchedRows and (kind := joiner.kind_of(table.variable, rows.values)):
            form = table.row_layout(), table.is_table, repr(table.traits), frozen(update.constraint)
            alike[kind, table.set, form].append(update)
        else:
            left.append(update)
    for key, own in alike.items():
        prove = partial(_is_row_wise, own[0], numbers, settings)
        if len(own) > 1 and plans.of_kind((key, numbers.names), prove):
            counts = [update.parameter.shape[0] for update in own]
            _run(own, joiner.join([update.gradient for update in own], counts), numbers, settings)
        else:
            left += own
    return left


def _is_row_wise(update: Update, numbers: StepNumbers, settings: Settings) -> bool:
    """By the proof that a kernel needs: else one table's rows might bear on another's."""
    traced = trace_of(update.parameter, update.formula(settings), update.step(numbers, "float32"))
    return not isinstance(traced, str)


def _run(updates: list[Update], rows: JoinedRows, numbers: StepNumbers, settings: Settings) -> None:
    first = updates[0].parameter
    step = numbers.of_set(first.set, first.dtype)
    if first.debts:
        totals = native.tensor(native.stack([update.totals for update in updates]), first.dtype)
        own = (
            along_rows(x, len(first.shape)) for x in native.unstack(rows.for_each_row(totals), 1)
        )
        step = replace(step, shared=step.shared | dict(zip(TABLE_TOTALS, own, strict=True)))
    columns = list(zip(*(update.parameter.columns() for update in updates), strict=True))
    old = list(map(rows.read, columns))
    weight, state = native.tensor(old[0], first.dtype), first.state_of(old[1:])
    weight, state = updates[0].formula(settings)(step, rows.gradient, weight, state)
    weight, state = first.storable(weight, state, rows.ids, step.updates)
    for column, values, before in zip(
        columns, [weight, *first.stored_for(state)], old, strict=True
    ):
        rows.write(column, values, before)
