"""Gradient accumulation, in one dense accumulator for each parameter."""

from collections.abc import Container, Mapping

from talweg.backend import Variable, native
from talweg.engine.parameter import Parameter, Update
from talweg.engine.rows import Gradient, TouchedRows
from talweg.engine.variables import is_overwritten


def add(
    accumulators: Mapping[Parameter, Variable], gradients: Mapping[Parameter, Gradient]
) -> None:
    for parameter, gradient in gradients.items():
        accumulator = accumulators[parameter]
        if isinstance(gradient, TouchedRows):
            ids, values = gradient
            native.write_rows(accumulator, ids, native.read_rows(accumulator, ids) + values)
        elif is_overwritten(parameter.variable):
            native.write(accumulator, native.maximum(native.read(accumulator), gradient))
        else:
            native.write(accumulator, native.read(accumulator) + gradient)


def means(
    accumulators: Mapping[Parameter, Variable], in_last_batch: Container[Parameter], steps: int
) -> list[Update]:
    updates = []
    for parameter, accumulator in accumulators.items():
        summed = native.read(accumulator)
        update = Update.of(
            parameter, summed if is_overwritten(parameter.variable) else summed / steps
        )
        if not parameter.is_table and parameter not in in_last_batch:
            # It may have had a gradient in an earlier micro-batch; if not, it stays as it is.
            update = update._replace(mask=native.total(native.absolute(summed)) != 0)
        updates.append(update)
    return updates


def clear(accumulators: Mapping[Parameter, Variable]) -> None:
    for accumulator in accumulators.values():
        native.write(accumulator, native.zeros_like(native.read(accumulator)))
