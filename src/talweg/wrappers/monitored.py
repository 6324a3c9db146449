"""Recording the rate and the gradient norm of each update."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras

from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, kernels, native
from talweg.engine.chain.clipping import global_norm
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.parts import Parts
from talweg.engine.chain.stage import Stage
from talweg.engine.gradients import CheckedRows, TouchedRows, is_sparse, standardize, values_of
from talweg.engine.rule import Rule
from talweg.engine.update.rows import merged, why_no_kernel
from talweg.wrappers.accumulated_norm import AccumulatedNorm
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.transformed import Transformed


class Record(NamedTuple):
    """The entries of the one variable that a step writes and a callback fetches."""

    learning_rate: Any
    gradient_norm: Any
    touched_rows: Any
    mean_norm: Any
    norms_in_mean: Any


@register
class Monitored(OptimizerWrapper):
    """Records the learning rate and the gradient norm of each update, and changes nothing.

    `talweg.callbacks.LogOptimizer` puts what it records into the logs of `fit`. In a loop of your
    own, call `readings()`. It may sit anywhere among other wrappers, as long as it is beneath a
    loss scaler.

    The norm is that of all gradients together. It is taken before clipping, with any loss scale
    divided out and with repeated ids summed. Under gradient accumulation it is the norm of the mean
    over the micro-batches, and so changes once for each real update.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        name: The wrapper's name.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Monitored(keras.optimizers.SGD(0.5, clipnorm=1.0))
        >>> optimizer.apply([keras.ops.array([3.0, 4.0])], [weight])
        >>> optimizer.readings()
        {'learning_rate': 0.5, 'gradient_norm': 5.0}
    """

    _reads_gradients = False  # it can do with repeated ids

    def __init__(self, optimizer: Any, name: str | None = None) -> None:
        super().__init__(optimizer, name)
        self._scaler_skips = self.add_counter("scaler_skips")

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        shape = (len(Record._fields),)
        self._record = self.add_variable(shape, dtype=self._widest_dtype, name="record")
        self._tables = frozenset(map(id, self.tables()))
        self._accumulated = self._follow_accumulation(variables)

    def _follow_accumulation(self, variables: list[Variable]) -> AccumulatedNorm | None:
        stages = list(_stages_within(self._inner))
        periods = {stage._calls_per_update() for stage in stages}
        if periods == {1}:
            return None
        whole = next((stage for stage in stages if isinstance(stage, Parts)), None)
        is_by_whole = whole is not None and whole._accumulation is not None
        sums = whole._own_accumulators() if whole and is_by_whole else self._accumulators()
        before_sums = stages[: stages.index(whole)] if whole and is_by_whole else stages
        if any(isinstance(stage, Transformed) for stage in before_sums):
            cure = "a `Transformed` beneath it changes them first. Put `Monitored` inside that."
        elif not is_by_whole and (len(periods) > 1 or not sums.keys() >= set(map(id, variables))):
            cure = "its parts accumulate separately. Give that option to the `Partition` instead."
        else:
            return AccumulatedNorm(self, sums, are_scaled=is_by_whole)
        self._notices.warn(
            "Under `gradient_accumulation_steps`, Monitored records the norms of the micro-batches "
            f"and not that of their mean, because {cure}"
        )
        return None

    def readings(self) -> dict[str, float]:
        """The latest `learning_rate` and `gradient_norm`, and with lazy tables `touched_rows`."""
        if not self.built:
            raise ValueError("Monitored has recorded nothing yet. Take a step first.")
        return self._named(Record(*self._record.numpy().tolist()))

    def _named(self, record: Record) -> dict[str, float]:
        named = {"learning_rate": record.learning_rate, "gradient_norm": record.gradient_norm}
        return named | ({"touched_rows": record.touched_rows} if self._tables else {})

    def _restart_mean(self) -> None:
        if self.built:
            record = Record(*self._record.numpy().tolist())
            restarted = list(record._replace(mean_norm=0.0, norms_in_mean=0.0))
            self._record.assign(native.tensor(restarted, self._record.dtype))

    def _note_scaler_skip(self, is_skipped: Tensor) -> None:
        super()._note_scaler_skip(is_skipped)
        skips = native.read(self._scaler_skips)
        native.write(self._scaler_skips, skips + native.cast_like(is_skipped, skips))

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        pairs, by_kernel = self._split_off_unmerged(pairs)
        measured = self._merged([pair for pair in pairs if id(pair[1]) not in by_kernel])
        values, tables = [values_of(gradient) for gradient, _ in measured], self._tables
        rate, unit = self._rate_of_update(context), 1 / (self.loss_scale_factor or 1)
        touched = self._scalar(sum(_touched(g, v) for g, v in measured if id(v) in tables))
        if by_kernel:
            rows, sizes = zip(*by_kernel.values(), strict=True)
            norms, counts = native.unstack(kernels.measure(rows, list(sizes)), axis=1)
            values, touched = [*values, norms], touched + self._scalar(native.total(counts))
        if self._accumulated:
            norm, outcome = self._accumulated.around_step(pairs, measured, unit, context)
        else:
            norm = global_norm(values, self._widest_dtype, unit)
            outcome = self._pass_on(pairs, context, context.averages)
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
        jit_compile = all(getattr(stage, "jit_compile", True) for stage in _stages_within(self))
        if self._accumulated or any(why_no_kernel(t, jit_compile) for t in self.tables()):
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
        return native.placed(native.tensor(value, self._widest_dtype), self._record)

    def _rate_of_update(self, context: Context) -> Tensor:
        rate, rule = self._scalar(self._get_rate(context)), _leading_stage(self)
        if isinstance(rule, Rule) and type(rule).step_rate is not Rule.step_rate:
            rate = rule.step_rate(rate, self._scalar(rule._update_count()))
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


def _stages_within(stage: Stage) -> Iterator[Stage]:
    yield stage
    for inner in stage._beneath():
        yield from _stages_within(inner)


def _leading_stage(stage: Stage) -> Stage:
    """The one whose rate `learning_rate` reads."""
    beneath: Sequence[Stage] = stage._beneath()
    if not beneath:
        return stage
    return _leading_stage(stage.leading().stage if isinstance(stage, Parts) else beneath[0])
