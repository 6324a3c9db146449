"""Handing the updates of rows to kernels in machine code, where that is sure to be right."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from talweg._core.notices import Notices
from talweg.backend import Tensor, kernels, native
from talweg.backend.row_kernels import RowJob
from talweg.engine.chain.merging import why_no_kernel
from talweg.engine.gradients import CheckedRows, TouchedRows
from talweg.engine.state.debts import FIELDS
from talweg.engine.step import Step
from talweg.engine.update.formula import Formula
from talweg.engine.update.numbers import StepNumbers, unpacked
from talweg.engine.update.parameter import Parameter, Update
from talweg.engine.update.plans import Plans, frozen
from talweg.engine.update.settings import Settings
from talweg.kernels import library
from talweg.kernels.program import NotRowWiseError, Program, Recorder, Traced


def constants_of(traces: Sequence[Traced]) -> np.ndarray[Any, Any]:
    """With one to spare, so that the buffer is never empty."""
    with np.errstate(over="ignore"):
        return np.array([(*traced.constants, 0.0) for traced in traces], "float32")


def warn_of_failure(failure: str, notices: Notices) -> None:
    notices.warn(f"Tables are updated without row kernels, which is slower, as {failure}.")


class RowPlan:
    """The kernel calls for the tables of a step, which it knows by their places.

    Args:
        traces: For each table its traced formula, or why it has no kernel.
    """

    def __init__(self, updates: list[Update], traces: list[Traced | str]) -> None:
        self.refusals = [traced if isinstance(traced, str) else None for traced in traces]
        alike: dict[tuple[Program, bool], dict[int, Traced]] = defaultdict(dict)
        for place, traced in enumerate(traces):
            if not isinstance(traced, str):
                alike[traced.program, type(updates[place].gradient) is TouchedRows][place] = traced
        self._calls = []
        for (program, are_merged), own in alike.items():
            tables = [updates[place].parameter for place in own]
            columns = [table.columns() for table in tables]
            job = RowJob(program, constants_of(list(own.values())), columns)
            self._calls.append((job, list(own), [table.set for table in tables], are_merged))

    def run(self, updates: list[Update], numbers: StepNumbers) -> None:
        for job, places, sets, are_merged in self._calls:
            gradients = [updates[place].gradient for place in places]
            totals = [x for place in places if (x := updates[place].totals) is not None]
            packed = numbers.packed_for_tables(sets, totals, job.program.seed is not None)
            kernels.update(job, gradients, packed, are_merged)


def of_half_size_weights(updates: list[Update], settings: Settings) -> list[Update]:
    """Dense updates that round are not fused. A kernel takes them with all rows touched."""
    if settings.rule.whole_tensor_need or settings.cautious:
        return []
    found = [
        update
        for update in updates
        if update.parameter.is_rounded
        and update.parameter.shape
        and update.parameter.traits.get("element_wise", True)
        and update.mask is None
        and not isinstance(update.gradient, CheckedRows)
    ]
    obstacles = why_no_kernel([u.parameter.variable for u in found], settings.jit_compile)
    return [_with_all_rows(u) for u, obstacle in zip(found, obstacles, strict=True) if not obstacle]


def _with_all_rows(update: Update) -> Update:
    ids = native.tensor(np.arange(update.parameter.shape[0], dtype="int32"))
    return update._replace(gradient=TouchedRows(ids, update.gradient))


def plan_for(
    updates: list[Update], numbers: StepNumbers, settings: Settings, plans: Plans, notices: Notices
) -> RowPlan:
    def loaded(update: Update) -> Traced | str:
        traced = trace_of(
            update.parameter, update.formula(settings), update.step(numbers, "float32")
        )
        if not isinstance(traced, str) and (failure := kernels.why_not_compiled(traced.program)):
            warn_of_failure(failure, notices)
            return failure
        return traced

    def traced(update: Update, obstacle: str | None) -> Traced | str:
        table = update.parameter
        if obstacle and settings.jit_compile and obstacle == library.failure():
            warn_of_failure(obstacle, notices)
        if obstacle or settings.cautious:
            return obstacle or "`cautious` counts entries over all touched rows"
        kind = table.row_layout(), repr(table.traits), frozen(update.constraint), numbers.names
        return plans.of_kind(kind, lambda: loaded(update))

    # These may differ from step to step, as a table may be moved.
    obstacles = why_no_kernel([u.parameter.variable for u in updates], settings.jit_compile)
    forms = [(type(update.gradient), frozen(update.constraint)) for update in updates]
    return plans.of_members(
        [update.parameter for update in updates],
        (numbers.names, obstacles, forms),
        lambda: RowPlan(updates, list(map(traced, updates, obstacles))),
    )


def trace_of(parameter: Parameter, formula: Formula, step: Step) -> Traced | str:
    """Twice, for different numbers of rows: a rule that depends on that number gives two."""
    names = list(step.shared)
    shapes = [parameter.shape, *(tuple(slot.shape) for slot in parameter.slots.values())]
    if any(tuple(number.shape) for number in step.shared.values()):
        return "`prepare` gives the rule more than scalars"
    if any(shape[:1] != parameter.shape[:1] for shape in shapes):
        return "the rule has state that is not kept by rows"
    fields = FIELDS if parameter.debts else ()
    slots = [*parameter.slots, *fields]
    shapes += [(1,) * len(parameter.shape)] * len(fields)

    def function(updates: Tensor, gradient: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
        state = dict(zip(slots, rest, strict=False))
        own_step = unpacked(rest[len(state) :], names, updates)
        weight, state = formula(own_step, gradient, weight, state)
        return [weight, *(state[name] for name in slots)]

    def trace(rows: int) -> Traced:
        recorder = Recorder(rows, width)
        inputs = [recorder.gradient((rows, *parameter.shape[1:]))]
        for place, shape in enumerate(shapes):
            inputs.append(recorder.column((rows, *shape[1:]), rounded.get(place)))
        inputs += map(recorder.number, range(2 + len(names)))
        seed = recorder.number(2 + len(names)) if rounded else None
        return recorder.finish(kernels.translate(function, recorder, inputs), len(fields), seed)

    width, rounded = math.prod(parameter.shape[1:]), parameter.rounded_columns()
    lengths = {width, *(length for shape in shapes for length in shape[1:])}
    try:
        first, second = map(trace, [n for n in range(5, 7 + len(lengths)) if n not in lengths][:2])
    except NotRowWiseError as error:
        return f"the rule {error}"
    except Exception as error:  # if it is a fault of the rule's, the plain path raises it
        return f"the rule cannot be traced ({type(error).__name__})"
    return first if repr(first) == repr(second) else "the rule depends on the number of rows"
