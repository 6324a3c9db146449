"""Measuring the rate and the gradient norm of each update, into one variable."""

from typing import Any, NamedTuple

import keras

from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, kernels, native
from talweg.engine.chain.clipping import global_norm
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.merging import merged, standardize, why_no_kernel
from talweg.engine.chain.parts import PartsStage
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import CheckedRows, Pairs, TouchedRows, is_sparse, values_of
from talweg.engine.rule import Rule
from talweg.engine.state.making import Maker
from talweg.engine.update.stage import RuleStage
from talweg.wrappers.accumulated_norm import AccumulatedNorm
from talweg.wrappers.averaging.stage import AveragingStage
from talweg.wrappers.transformed import TransformingStage


class Record(NamedTuple):
    """The entries of the one variable that a step writes and a callback fetches."""

    learning_rate: Any
    gradient_norm: Any
    touched_rows: Any
    mean_norm: Any
    norms_in_mean: Any


class MonitoringStage(Stage):
    reads_gradients = False  # it can do with repeated ids

    def __init__(self, supplies: Supplies, inner: Stage, scaler_skips: Variable) -> None:
        super().__init__(supplies, inner)
        self._scaler_skips = scaler_skips

    def build(self, record: Variable, maker: Maker) -> None:
        self._record, self._tables = record, frozenset(map(id, self.tables()))
        self._accumulated = self._follow_accumulation(maker)

    def _follow_accumulation(self, maker: Maker) -> AccumulatedNorm | None:
        stages = list(self.beneath[0].walk())
        periods = {stage.calls_per_update() for stage in stages}
        if periods == {1}:
            return None
        whole = next((stage for stage in stages if isinstance(stage, PartsStage)), None)
        sums, before_sums, is_by_whole = self.accumulators(), stages, False
        if whole and whole.accumulation:
            sums, before_sums, is_by_whole = (
                whole.accumulation.sums,
                stages[: stages.index(whole)],
                True,
            )
        if any(isinstance(stage, TransformingStage) for stage in before_sums):
            cure = "a `Transformed` beneath it changes them first. Put `Monitored` inside that."
        elif not is_by_whole and (
            len(periods) > 1 or not sums.keys() >= set(map(id, self.weights))
        ):
            cure = "its parts accumulate separately. Give that option to the `Partition` instead."
        else:
            return AccumulatedNorm(self, maker, sums, are_scaled=is_by_whole)
        self.notices.warn(
            "Under `gradient_accumulation_steps`, Monitored records the norms of the micro-batches "
            f"and not that of their mean, because {cure}"
        )
        return None

    def note_scaler_skip(self, is_skipped: Tensor) -> None:
        skips = native.read(self._scaler_skips)
        native.write(self._scaler_skips, skips + native.cast_like(is_skipped, skips))

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        pairs, by_kernel = self._split_off_unmerged(pairs)
        measured = self._merged([pair for pair in pairs if id(pair[1]) not in by_kernel])
        values, tables = [values_of(gradient) for gradient, _ in measured], self._tables
        rate, unit = self._rate_of_update(context), 1 / (self.loss_scale_factor() or 1)
        touched = self._scalar(sum(_touched(g, v) for g, v in measured if id(v) in tables))
        if by_kernel:
            rows, sizes = zip(*by_kernel.values(), strict=True)
            norms, counts = native.unstack(kernels.measure(rows, list(sizes)), axis=1)
            values, touched = [*values, norms], touched + self._scalar(native.total(counts))
        if self._accumulated:
            norm, outcome = self._accumulated.around_step(pairs, measured, unit, context)
        else:
            norm = global_norm(values, self._record.dtype, unit)
            outcome = self.pass_on(pairs, context, context.averages)
        self._write_record(rate, norm, touched, outcome.is_update)
        return outcome

    def _split_off_unmerged(self, pairs: Pairs) -> tuple[Pairs, dict[int, tuple[Any, int]]]:
        """Where nothing beneath needs the sums of repeated ids, a kernel measures them unwritten.

        Returns:
            The pairs to pass on, and by the `id` of each such table its gradient and row count.
        """
        unmerged = {
            id(table): (rows, table.shape[0])
            for rows, table in pairs
            if type(rows) is CheckedRows and id(table) in self._tables
        }
        if not unmerged:
            return pairs, {}
        jit_compile = all(
            s.settings.jit_compile for s in self.walk() if isinstance(s, RuleStage | AveragingStage)
        )
        if self._accumulated or any(why_no_kernel(self.tables(), jit_compile)):
            return merged(pairs, jit_compile), {}
        return pairs, unmerged

    def _merged(self, pairs: Pairs) -> Pairs:
        """An optimizer that is not ours receives its gradients as they were given."""
        pairs = [pair for pair in pairs if not is_overwritten(pair[1])]
        for place in native.unusual_places([g for g, _ in pairs], beside=self._record):
            gradient, weight = pairs[place]
            by_rows = id(weight) in self._tables or is_sparse(gradient)
            pairs[place] = standardize(gradient, weight, by_rows), weight
        return pairs

    def _scalar(self, value: Any) -> Tensor:
        return native.placed(native.tensor(value, self._record.dtype), self._record)

    def _rate_of_update(self, context: Context) -> Tensor:
        rate, stage = self._scalar(self.get_rate(context)), self.leading()
        while stage.beneath:
            stage = stage.leading()
        if (
            isinstance(stage, RuleStage)
            and type(stage.settings.rule).step_rate is not Rule.step_rate
        ):
            rate = stage.settings.rule.step_rate(rate, self._scalar(stage.update_count()))
        return native.reshape(rate, ())

    def _write_record(self, rate: Tensor, norm: Tensor, touched: Tensor, is_update: Any) -> None:
        stored = native.read(self._record)
        old, counts = Record(*native.unstack(stored)), native.isfinite(norm)
        shown = norm
        if is_update is not True:
            is_update = native.placed(native.tensor(is_update), self._record)
            if self._accumulated:
                shown = native.where(is_update | ~counts, norm, old.gradient_norm)
            counts = counts & is_update
        count = old.norms_in_mean + native.cast_like(counts, stored)
        # A running mean, as a sum of finite norms could overflow.
        mean = native.where(counts, old.mean_norm + (norm - old.mean_norm) / count, old.mean_norm)
        native.write(self._record, native.stack(Record(rate, shown, touched, mean, count)))


def _touched(gradient: Any, table: Variable) -> Any:
    if not isinstance(gradient, TouchedRows):
        return native.total(native.tensor(native.nonzero_rows(gradient), "int32"))
    if native.has_static_shapes(table):
        return native.total(native.tensor(gradient.indices < table.shape[0], "int32"))
    length = gradient.indices.shape[0]
    return keras.ops.shape(gradient.indices)[0] if length is None else length
