"""The norm of an accumulated gradient, at the cost of the touched rows."""

from collections.abc import Mapping
from typing import Any

from talweg._core.variables import is_overwritten, widest_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.clipping import global_norm
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.stage import Stage
from talweg.engine.gradients import Pairs, TouchedRows, along_rows, as_dense, scaled
from talweg.engine.state.making import Maker


class AccumulatedNorm:
    """Reads the sums that the optimizer beneath a wrapper accumulates.

    A lazy table's sum is too large to read. So its norm is carried from one micro-batch to the
    next, each of which takes out the old values of its rows and puts in the new ones.

    Args:
        stage: The wrapper's.
        maker: It gets the carried norms.
        sums: By the `id` of their weights.
        are_scaled: Whether they still have `loss_scale_factor` in them.
    """

    def __init__(
        self, stage: Stage, maker: Maker, sums: Mapping[int, Variable], are_scaled: bool
    ) -> None:
        self._stage, self._sums, self._are_scaled = stage, sums, are_scaled
        self._dtype = widest_dtype(stage.weights)
        self._carried = {
            id(table): maker.add_slot(table, "pending_norm", shape=(), dtype=self._dtype)
            for table in stage.tables()
        }

    def around_step(
        self, pairs: Pairs, merged: Pairs, unit: float, context: Context
    ) -> tuple[Tensor, Outcome]:
        """Pass `pairs` on. Returns the norm of the mean, were this the last micro-batch."""
        stage = self._stage
        if unit != 1 and not self._are_scaled:
            factor = native.tensor(unit, self._dtype)
            merged, unit = [(scaled(g, factor), v) for g, v in merged], 1.0
        dense, by_table = self._with_micro_batch({id(v): g for g, v in merged}, context)
        steps = stage.calls_per_update()
        norm = global_norm([*dense, *by_table.values()], self._dtype, unit / steps)
        pairs = [(_once_known(norm, gradient), weight) for gradient, weight in pairs]
        calls = native.read_counter(stage.call_counter())
        outcome = stage.pass_on(pairs, context, context.averages)
        now = native.read_counter(stage.call_counter())
        was_skipped, is_pending = native.placed(now == calls), native.placed(now % steps != 0)
        for key, carried in self._carried.items():
            old = native.read(carried)
            new = native.zeros_like(old)  # the sum of a frozen table is dropped
            if key in by_table:
                new = native.where(is_pending, by_table[key], new)
            native.write(carried, native.where(was_skipped, old, new))
        return norm, outcome

    def _with_micro_batch(
        self, gradients: Mapping[int, Any], context: Context
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The new sums of the dense weights, and the norms of those of the tables."""
        dense, by_table = [], {}
        for weight in self._stage.weights:
            key, gradient = id(weight), gradients.get(id(weight))
            if key in context.frozen or is_overwritten(weight):
                continue
            if key in self._carried:
                by_table[key] = self._norm_of_table(weight, gradient)
            else:
                total = native.tensor(native.read(self._sums[key]), self._dtype)
                if gradient is not None:
                    total = total + native.tensor(as_dense(gradient, weight), self._dtype)
                dense.append(total)
        return dense, by_table

    def _norm_of_table(self, table: Variable, gradient: Any) -> Tensor:
        total, carried = self._sums[id(table)], native.read(self._carried[id(table)])
        if gradient is None:
            return carried
        if not isinstance(gradient, TouchedRows):
            return global_norm([native.read(total) + gradient], self._dtype)
        is_real = along_rows(gradient.indices < table.shape[0], len(table.shape))
        rows = native.where(is_real, native.read_rows(total, gradient.indices), 0.0)
        old, new = (global_norm([x], self._dtype) for x in (rows, rows + gradient.values))
        # As a product of roots, since the squares could overflow.
        others = native.sqrt(native.maximum(carried - old, 0.0)) * native.sqrt(carried + old)
        return global_norm([others, new], self._dtype)


def _once_known(norm: Tensor, gradient: Any) -> Any:
    """So that XLA sees that the rows of a sum are read before they are written."""
    if isinstance(gradient, TouchedRows):
        return gradient._replace(indices=native.after([norm], gradient.indices))
    return gradient
