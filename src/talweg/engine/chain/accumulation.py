"""Gradient accumulation, in one dense accumulator for each weight.

A table also has a log of the ids that its micro-batches touched, so that neither they nor the
real update visit its other rows.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import keras

from talweg._core.notices import Notices, is_large
from talweg._core.variables import is_overwritten, plain_number
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context
from talweg.engine.chain.merging import merged_rows
from talweg.engine.chain.stage import Stage
from talweg.engine.gradients import Gradient, Pairs, TouchedRows, along_rows, values_of
from talweg.engine.state.making import Maker, add_integer_a_row

LOG_IDS, LOG_COUNT = "touched", "touches"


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
        return merged_rows(ids, native.tensor(places, "float32") + 1, self.capacity).indices


class Accumulation:
    """
    Args:
        sums: By the `id` of their weights.
        tables: The weights that get a log.
    """

    def __init__(
        self, steps: int, sums: dict[int, Variable], tables: list[Variable], maker: Maker
    ) -> None:
        self.steps, self.sums = steps, sums
        self._logs = {
            id(table): RowLog(
                add_integer_a_row(maker, table, LOG_IDS),
                maker.add_slot(table, LOG_COUNT, shape=(), dtype="int"),
            )
            for table in tables
        }

    def run(
        self, stage: Stage, pairs: Pairs, context: Context, update: Callable[[Pairs, Context], Any]
    ) -> Tensor:
        """Take a micro-batch. After the last one, call `update` with the means, and say so."""
        is_due = (native.read_counter(stage.call_counter()) + 1) % self.steps == 0
        reaches, latest = self._add(pairs), {id(weight) for _, weight in pairs}
        trained = [weight for weight in stage.weights if id(weight) not in context.frozen]
        for key in filter(context.frozen.__contains__, self.sums):
            self._drop_pending(key)

        def finish(reaches: Mapping[int, Tensor]) -> None:
            means = [(self._take_mean(w, reaches.get(id(w))), w) for w in trained]
            # A weight may have had a gradient in an earlier micro-batch; if not, it stays as it is.
            masks = {
                id(weight): native.total(native.absolute(values_of(mean))) != 0
                for mean, weight in means
                if id(weight) not in latest
            }
            update(means, replace(context, masks={**context.masks, **masks}, averages=None))
            for log in self._logs.values():
                log.clear()

        is_left = is_due
        if reaches:
            counts = {k: native.tensor(native.read(self._logs[k].count), "int32") for k in reaches}
            fits = [counts[key] <= native.tensor(reach, "int32") for key, reach in reaches.items()]
            is_logged = reduce(operator.and_, fits)
            stage.run_if(is_due & is_logged, partial(finish, reaches), context)
            is_left = is_due & ~is_logged
        stage.run_if(is_left, partial(finish, {}), context)
        return is_due

    def _add(self, pairs: Pairs) -> dict[int, Tensor]:
        """Return, for the tables that were logged, how far their logs would be read."""
        reaches = {}
        for gradient, weight in pairs:
            total = self.sums[id(weight)]
            if isinstance(gradient, TouchedRows):
                ids, values = gradient
                native.write_rows(total, ids, native.read_rows(total, ids) + values)
            elif is_overwritten(weight):
                native.write(total, native.maximum(native.read(total), gradient))
            else:
                native.write(total, native.read(total) + gradient)
            if log := self._logs.get(id(weight)):
                if isinstance(gradient, TouchedRows) and is_large(weight):
                    log.append(gradient.indices)
                    reaches[id(weight)] = log.reach(gradient.indices, self.steps)
                else:
                    log.give_up()
        return reaches

    def _drop_pending(self, key: int) -> None:
        """A frozen weight stays as it is, also once it is unfrozen."""
        total, log = self.sums[key], self._logs.get(key)

        def drop() -> None:
            native.write(total, native.zeros_like(native.read(total)))

        if log is None:
            drop()
        else:
            native.run_if(native.read(log.count) > 0, drop, [total])
            log.clear()

    def _take_mean(self, weight: Variable, reach: Tensor | None) -> Gradient:
        """It leaves the accumulator at zero."""
        total = self.sums[id(weight)]
        if reach is not None:
            ids = self._logs[id(weight)].distinct(reach)
            is_real = along_rows(ids < total.shape[0], len(total.shape))
            means = native.where(is_real, native.read_rows(total, ids) / self.steps, 0.0)
            touched = merged_rows(ids, means, total.shape[0])
            native.write_rows(total, native.after([touched.values], ids), native.zeros_like(means))
            return touched
        summed = native.read(total)
        mean = native.copy(summed) if is_overwritten(weight) else summed / self.steps
        native.write(total, native.zeros_like(summed))
        return _by_rows(mean, weight) if id(weight) in self._logs else mean


def warn_of_pending(stage: Stage) -> None:
    """At the end of `fit`."""
    periods = ((each.call_counter(), each.calls_per_update()) for each in stage.walk())
    counts = [(int(plain_number(calls)) % steps, steps) for calls, steps in periods if steps > 1]
    pending, steps = max(counts, default=(0, 1))
    if pending:
        Notices().warn(
            f"`fit` has ended with {pending} of the {steps} batches of an update accumulated, and "
            "those count only if training goes on. To end on an update of them, list "
            "`talweg.callbacks.ApplyPending()`."
        )


def _by_rows(mean: Tensor, table: Variable) -> Gradient:
    """Where shapes are static, all rows must be listed, which only a small table can afford."""
    if parts := native.touched_parts(mean):
        return TouchedRows(*parts)
    if is_large(table):
        return mean
    ids = keras.ops.arange(table.shape[0], dtype="int32")
    return TouchedRows(native.where(native.nonzero_rows(mean), ids, table.shape[0]), mean)
