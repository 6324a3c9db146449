"""Gradient accumulation, in one dense accumulator for each parameter.

A table also has a log of the ids that its micro-batches touched, so that neither they nor the
real update visit its other rows.
"""

import operator
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.notices import is_large
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context
from talweg.engine.gradients import Gradient, TouchedRows, along_rows
from talweg.engine.update.parameter import Parameter, Update


@dataclass
class RowLog:
    """Has room for as many ids as the table has rows. A count beyond that means "any row"."""

    ids: Variable
    count: Variable
    longest: int = 0

    @property
    def capacity(self) -> int:
        return int(self.ids.shape[0])

    def append(self, ids: Tensor) -> None:
        count, length = native.read(self.count), keras.ops.shape(ids)[0]
        places = native.cast_like(keras.ops.arange(length), count) + count
        native.write_rows(self.ids, places % self.capacity, ids)
        added = count + native.cast_like(native.tensor(length), count)
        native.write(self.count, native.minimum(added, self.capacity + 1))

    def clear(self) -> None:
        native.write(self.count, native.zeros_like(native.read(self.count)))

    def give_up(self) -> None:
        native.write(self.count, native.zeros_like(native.read(self.count)) + self.capacity + 1)

    def reach(self, latest: Tensor, steps: int) -> Tensor:
        """How many entries the update reads. Where shapes are static, that has to be a guess."""
        if not native.has_static_shapes(self.ids):
            return native.minimum(native.read(self.count), self.capacity)
        length = keras.ops.shape(latest)[0]
        if not isinstance(length, int):
            return native.minimum(steps * length, self.capacity)
        self.longest = max(self.longest, length)  # so that a short last batch does not shrink it
        return min(steps * self.longest, self.capacity)

    def distinct(self, reach: Tensor) -> Tensor:
        count = native.read(self.count)
        places = native.cast_like(keras.ops.arange(reach), count)
        logged = native.cast_like(native.read_rows(self.ids, places), count)
        ids = native.where(places < count, logged, self.capacity)
        return native.merge_rows(ids, native.tensor(places, "float32") + 1, self.capacity)[0]


class Accumulation:
    def __init__(self, optimizer: Any, parameters: list[Parameter]) -> None:
        self.steps = optimizer.gradient_accumulation_steps
        self._run_if = optimizer._run_if
        sums = keras_private.accumulators(optimizer)
        self.sums = {parameter: sums[id(parameter.variable)] for parameter in parameters}
        self.logs = {}
        for parameter in filter(lambda parameter: parameter.is_table, parameters):
            ids = optimizer._add_integer_a_row(parameter.variable, "touched")
            count = optimizer.add_slot(parameter.variable, "touches", shape=(), dtype="int")
            self.logs[parameter] = RowLog(ids, count)

    def add(self, gradients: Mapping[Parameter, Gradient]) -> dict[Parameter, Tensor]:
        """Return, for the tables that were logged, how far their logs would be read."""
        reaches = {}
        for parameter, gradient in gradients.items():
            total = self.sums[parameter]
            if isinstance(gradient, TouchedRows):
                ids, values = gradient
                native.write_rows(total, ids, native.read_rows(total, ids) + values)
            elif parameter.is_overwritten:
                native.write(total, native.maximum(native.read(total), gradient))
            else:
                native.write(total, native.read(total) + gradient)
            if log := self.logs.get(parameter):
                if isinstance(gradient, TouchedRows) and is_large(parameter.variable):
                    log.append(gradient.indices)
                    reaches[parameter] = log.reach(gradient.indices, self.steps)
                else:
                    log.give_up()
        return reaches

    def run(
        self,
        gradients: Mapping[Parameter, Gradient],
        calls: Tensor,
        update: Callable[[list[Update]], Any],
        context: Context,
    ) -> Tensor:
        """Take a micro-batch. After the last one, call `update` with the means, and say so."""
        reaches, is_due = self.add(gradients), (calls + 1) % self.steps == 0
        trained = [p for p in self.sums if id(p.variable) not in context.frozen]
        for parameter in self.sums:
            if id(parameter.variable) in context.frozen:
                self._drop_pending(parameter)

        def finish(reaches: Mapping[Parameter, Tensor]) -> None:
            update([self._take_mean(p, reaches.get(p), gradients) for p in trained])
            for log in self.logs.values():
                log.clear()

        is_left = is_due
        if reaches:
            counts = {p: native.tensor(native.read(self.logs[p].count), "int32") for p in reaches}
            fits = [counts[p] <= native.tensor(reach, "int32") for p, reach in reaches.items()]
            is_logged = reduce(operator.and_, fits)
            self._run_if(is_due & is_logged, partial(finish, reaches), context)
            is_left = is_due & ~is_logged
        self._run_if(is_left, partial(finish, {}), context)
        return is_due

    def _drop_pending(self, parameter: Parameter) -> None:
        """A frozen weight stays as it is, also once it is unfrozen."""
        total, log = self.sums[parameter], self.logs.get(parameter)

        def drop() -> None:
            native.write(total, native.zeros_like(native.read(total)))

        if log is None:
            drop()
        else:
            native.run_if(native.read(log.count) > 0, drop, [total])
            log.clear()

    def _take_mean(
        self, parameter: Parameter, reach: Tensor | None, latest: Container[Any]
    ) -> Update:
        """It leaves the accumulator at zero."""
        total = self.sums[parameter]
        if reach is not None:
            rows = total.shape[0]
            ids = self.logs[parameter].distinct(reach)
            is_real = along_rows(ids < rows, len(total.shape))
            means = native.where(is_real, native.read_rows(total, ids) / self.steps, 0.0)
            touched = TouchedRows(*native.merge_rows(ids, means, rows))
            native.write_rows(total, native.after([touched.values], ids), native.zeros_like(means))
            return Update(parameter, touched, None)
        summed = native.read(total)
        mean = native.copy(summed) if parameter.is_overwritten else summed / self.steps
        native.write(total, native.zeros_like(summed))
        update = Update.of(parameter, mean, {})
        if parameter.is_table or parameter in latest:
            return update
        # It may have had a gradient in an earlier micro-batch; if not, it stays as it is.
        return update._replace(mask=native.total(native.absolute(mean)) != 0)
