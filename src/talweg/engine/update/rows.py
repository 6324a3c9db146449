"""Handing the updates of rows to kernels in machine code, where that is sure to be right."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from talweg.backend import Tensor, Variable, kernels, native
from talweg.backend.row_kernels import RowJob
from talweg.engine.chain.context import Pairs
from talweg.engine.facade import settings
from talweg.engine.gradients import CheckedRows, TouchedRows
from talweg.engine.step import Step
from talweg.engine.update.numbers import SetSteps
from talweg.engine.update.parameter import BoundRule, Parameter, Update
from talweg.kernels import library
from talweg.kernels.buffers import MOST_ROWS
from talweg.kernels.program import NotRowWiseError, Program, Recorder, Traced

_MOST_TRACES = 8  # beyond these, tracing anew for each changed setting costs more than it saves


def why_no_kernel(table: Variable, jit_compile: bool | str) -> str | None:
    """Whatever the rule is."""
    if jit_compile is False:
        return "the optimizer has `jit_compile=False`"
    dtype, shape = keras.backend.standardize_dtype(table.dtype), table.shape
    if dtype != "float32":
        return f"kernels are for float32, and it is {dtype}"
    if not (0 < shape[0] <= MOST_ROWS and math.prod(shape)):
        return f"kernels are not for its shape, {tuple(shape)}"
    return library.why_unavailable() or kernels.why_not(table)


def merged(pairs: Pairs, jit_compile: bool | str) -> Pairs:
    """With `TouchedRows` in the place of all `CheckedRows`; a kernel merges all tables at once."""
    pairs, by_kernel = list(pairs), []
    for place, (rows, table) in enumerate(pairs):
        if type(rows) is not CheckedRows:
            continue
        if why_no_kernel(table, jit_compile):
            pairs[place] = TouchedRows(*native.merge_rows(*rows, table.shape[0])), table
        else:
            by_kernel.append(place)
    if by_kernel:
        gradients, tables = zip(*(pairs[place] for place in by_kernel), strict=True)
        results = kernels.merge(gradients, [table.shape[0] for table in tables])
        for place, rows, table in zip(by_kernel, results, tables, strict=True):
            pairs[place] = TouchedRows(*rows), table
    return pairs


def constants_of(traces: Sequence[Traced]) -> np.ndarray[Any, Any]:
    """With one to spare, so that the buffer is never empty."""
    with np.errstate(over="ignore"):
        return np.array([(*traced.constants, 0.0) for traced in traces], "float32")


class RowSteps:
    """Traces one optimizer's rule for each kind of table, and runs like tables in one call.

    Attributes:
        refusals: For each table that has had an update, why no kernel made it; or None.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._traces: dict[Any, Traced | str] = {}
        self._traced_for: Any = None
        self._changes = 0
        self.refusals: dict[Parameter, str | None] = {}

    def forget(self) -> None:
        self._traced_for = None

    def take(
        self, updates: list[Update], steps: SetSteps, rule_of: Callable[[Update, Step], BoundRule]
    ) -> list[Update]:
        """Run what kernels can. Returns the other updates, with their rows merged."""
        self._forget_if_outdated(steps.shared_names)
        groups: dict[tuple[Program, bool], list[tuple[Update, Traced]]] = defaultdict(list)
        left = []
        for update in updates:
            traced = self._traced(update, steps, rule_of)
            self.refusals[update.parameter] = traced if isinstance(traced, str) else None
            if isinstance(traced, str):
                left.append(update)
            else:
                groups[traced.program, type(update.gradient) is TouchedRows].append(
                    (update, traced)
                )
        for (program, are_merged), group in groups.items():
            columns = [[u.parameter.variable, *u.parameter.slots.values()] for u, _ in group]
            job = RowJob(program, constants_of([traced for _, traced in group]), columns)
            numbers = _for_tables(steps, [u.parameter.set for u, _ in group])
            kernels.update(job, [u.gradient for u, _ in group], numbers, are_merged)
        pairs = merged(
            [(u.gradient, u.parameter.variable) for u in left], self._optimizer.jit_compile
        )
        return [u._replace(gradient=rows) for u, (rows, _) in zip(left, pairs, strict=True)]

    def _forget_if_outdated(self, shared_names: list[str]) -> None:
        wanted = settings.fingerprint(self._optimizer), shared_names
        if native.is_tracing() or wanted != self._traced_for:
            self._changes += not native.is_tracing()
            self._traces, self._traced_for = {}, wanted

    def _traced(
        self, update: Update, steps: SetSteps, rule_of: Callable[[Update, Step], BoundRule]
    ) -> Traced | str:
        parameter = update.parameter
        if reason := why_no_kernel(parameter.variable, self._optimizer.jit_compile):
            return reason
        if self._optimizer.cautious:
            return "`cautious` counts entries over all touched rows"
        if parameter.narrow:
            return "kernels are for float32, and its state is bfloat16"
        if self._changes > _MOST_TRACES and not native.is_tracing():
            return "the rule's settings keep changing"
        kind = parameter.row_layout(), repr(parameter.traits), settings.frozen(update.constraint)
        if kind not in self._traces:
            self._traces[kind] = _trace(update, steps.of_set(parameter.set, "float32"), rule_of)
        return self._traces[kind]


def _for_tables(steps: SetSteps, sets: list[int]) -> list[Tensor]:
    """With groups each table has its own numbers, and so all still share one call."""
    numbers, by_set = steps.numbers("float32")
    if not by_set:
        return [native.reshape(x, ()) if len(x.shape) else x for x in numbers]
    places = native.tensor(np.array(sets, "int32"))
    zeros = native.zeros_like(native.tensor(places, "float32"))
    return [native.take(x, places, 0) if i in by_set else x + zeros for i, x in enumerate(numbers)]


def _trace(
    update: Update, step: Step, rule_of: Callable[[Update, Step], BoundRule]
) -> Traced | str:
    """Twice, for different numbers of rows: a rule that depends on that number gives two."""
    parameter, names = update.parameter, list(step.shared)
    shapes = [parameter.shape, *(tuple(slot.shape) for slot in parameter.slots.values())]
    if any(tuple(number.shape) for number in step.shared.values()):
        return "`prepare` gives the rule more than scalars"
    if any(shape[:1] != parameter.shape[:1] for shape in shapes):
        return "the rule has state that is not kept by rows"

    def function(updates: Tensor, gradient: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
        state = dict(zip(parameter.slots, rest, strict=False))
        rate, number, *shared = rest[len(state) :]
        own_step = Step(rate, number, updates, dict(zip(names, shared, strict=True)))
        weight, state = rule_of(update, own_step)(gradient, weight, state)
        return [weight, *(state[name] for name in parameter.slots)]

    def trace(rows: int) -> Traced:
        recorder = Recorder(rows, width)
        inputs = [recorder.gradient((rows, *parameter.shape[1:]))]
        inputs += [recorder.column((rows, *shape[1:])) for shape in shapes]
        inputs += map(recorder.number, range(2 + len(names)))
        return recorder.finish(kernels.translate(function, recorder, inputs))

    width = math.prod(parameter.shape[1:])
    lengths = {width, *(length for shape in shapes for length in shape[1:])}
    try:
        first, second = map(trace, [n for n in range(5, 7 + len(lengths)) if n not in lengths][:2])
    except NotRowWiseError as error:
        return f"the rule {error}"
    except Exception as error:  # if it is a fault of the rule's, the plain path raises it
        return f"the rule cannot be traced ({type(error).__name__})"
    return first if repr(first) == repr(second) else "the rule depends on the number of rows"
