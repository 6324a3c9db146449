"""The stage that makes one real update by a rule."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from talweg._core.keras_hooks.keras_private import StoredRate
from talweg._core.subclasses import overrides
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.chain.context import Context, Outcome, SharedAverages
from talweg.engine.chain.merging import merged, standardize
from talweg.engine.chain.rate import Rate, current_value
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import (
    CheckedRows,
    Gradient,
    Pairs,
    TouchedRows,
    is_sparse,
    map_values,
    rows_or_dense,
)
from talweg.engine.state.debts import DebtKeeper
from talweg.engine.step import RATE_SCALE, State, Step
from talweg.engine.tables import TablePath, not_a_table_message
from talweg.engine.update import dense, ema, rows
from talweg.engine.update.catching_up import with_totals
from talweg.engine.update.constraints import RowConstraints
from talweg.engine.update.joined import run_joined
from talweg.engine.update.numbers import StepNumbers
from talweg.engine.update.parameter import Parameter, Update
from talweg.engine.update.plans import Plans
from talweg.engine.update.preparation import Preparation, with_survey
from talweg.engine.update.scales import GroupScales
from talweg.engine.update.settings import Settings


class RuleStage(Stage):
    """
    Attributes:
        parameters: By the `id` of their weights, and in their order.
        scalars: The variables of the rule's `scalars`.
        dtype: The widest that any of the weights works in.
    """

    settings: Settings
    groups: GroupScales
    dtype: str

    def __init__(self, supplies: Supplies, name: str, stored_rate: StoredRate) -> None:
        super().__init__(supplies)
        self._counter = stored_rate.counter
        self.rate = Rate(name, stored_rate, self.update_count, self.compiled)
        self.constraints = RowConstraints(self._counter, self.update_count)
        self.parameters: dict[int, Parameter] = {}
        self.scalars: dict[str, Variable] = {}
        self.accumulation: Accumulation | None = None
        self._plans = Plans()
        self._refusals: dict[Parameter, str | None] = {}  # why no kernel made the latest update

    def watch_tables(self) -> None:
        """From here on, it notices when something else sets one."""
        self.constraints.start(self.tables())
        debts = [parameter.debts for parameter in self.parameters.values() if parameter.debts]
        self._debt_keeper = DebtKeeper(self._counter, debts) if debts else None

    def _parameter_of(self, variable: Variable) -> Parameter:
        known = self.parameters.get(id(variable))
        return known or self.parameters[id(self.weights[self.settings.position(variable)])]

    def receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        pairs = [(self._received(g, self._parameter_of(v)), v) for g, v in pairs]
        if may_repeat and not self.settings.needs_sums:
            return pairs
        return merged(pairs, self.settings.jit_compile)

    def _received(self, gradient: Any, parameter: Parameter) -> Any:
        variable = parameter.variable
        if parameter.is_table:
            received = rows_or_dense(gradient, variable, is_table=True)
            if reason := self._slow_path_reason(variable, received):
                self.notices.slow_path(variable, reason)
            else:
                self.notices.slow_paths.pop(id(variable), None)
            return received
        lazy = self.settings.lazy
        if lazy and parameter.is_large and native.is_only_looked_up(variable, gradient):
            self.notices.warn(not_a_table_message(variable, lazy))
        if native.is_dense_like(gradient, parameter.shape, parameter.dtype):
            return gradient
        is_lazy = is_sparse(gradient) and self.settings.keeps_stray_rows(variable)
        return standardize(gradient, variable, is_lazy)

    def _slow_path_reason(self, table: Variable, gradient: Gradient) -> str | None:
        if self.settings.ema:
            return "`use_ema` averages every row on every step. Use `MovingAverage` instead."
        if table.constraint is not None and not self.constraints.has(table):
            return (
                "its constraint runs over every row. `NonNeg` need not, nor `MaxNorm`, `UnitNorm` "
                "and `MinMaxNorm` (at `rate=1`) with `axis=1`."
            )
        if isinstance(gradient, CheckedRows):
            return native.table_sized_work(table, has_kernel=True)  # else see `_note_refusal`
        if getattr(table, "regularizer", None) is not None:
            return (
                "its regularizer gives every row a gradient. Give the layer an "
                "`activity_regularizer` instead, which sees only the rows that are looked up."
            )
        return native.why_dense(table, gradient, self.settings.may_have_scaler)

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        self.compiled.note_use()
        if (factor := self.settings.loss_scale_factor) is not None:
            pairs = [
                (g if is_overwritten(v) else map_values(lambda x: x / factor, g), v)
                for g, v in pairs
            ]
        calls = native.read_counter(self._counter)
        if self.accumulation:
            pairs = [(g, self._parameter_of(v).variable) for g, v in pairs]
            outcome = Outcome(self.accumulation.run(self, pairs, context, self._update))
        else:
            outcome = Outcome(True, self._update(pairs, context))
        native.write_counter(self._counter, calls + 1)
        return outcome

    def _update(self, pairs: Pairs, context: Context) -> frozenset[int]:
        """In Keras's order: clip, decay, rule, average, constrain. Returns what was fused."""
        given = [Update.of(self._parameter_of(v), g, context.masks) for g, v in pairs]
        updates = [self._constrained(u, context) for u in given if not u.parameter.is_overwritten]
        written = self._run_rule(self._clipped(updates), context) if updates else frozenset()
        for update in given:
            if update.parameter.is_overwritten:
                native.write(update.parameter.variable, update.overwriting_value())
        if self.settings.ema:
            parameters = list(self.parameters.values())
            ema.update_averages(self.settings.ema, parameters, self.update_count(), context.frozen)
        for update in updates:
            if update.parameter.variable.constraint is not None and update.constraint is None:
                self._constrain(update.parameter.variable)
        if tables := [u.parameter.variable for u in updates if u.constraint is not None]:
            self.constraints.pass_over_if_due(tables, self._constrain)
        return written

    def _constrained(self, update: Update, context: Context) -> Update:
        """If nothing else moves the other rows, they go on meeting the constraint."""
        table = update.parameter.variable
        if not (update.parameter.is_table and self.constraints.has(table)):
            return update
        moves_all_rows = context.moves_all_rows or self.settings.ema
        return update if moves_all_rows else update._replace(constraint=table.constraint)

    def _constrain(self, variable: Variable) -> None:
        value = variable.constraint(variable)
        if scales := self.groups.of_sets():
            is_held = scales.rate[self.parameters[id(variable)].set] == 0
            value = native.where(is_held, native.cast_like(native.read(variable), value), value)
        native.write(variable, value)

    def _clipped(self, updates: list[Update]) -> list[Update]:
        given = [update.gradient for update in updates]
        if (gradients := self.settings.rule.clipped(given)) is given:
            return updates
        return [u._replace(gradient=g) for u, g in zip(updates, gradients, strict=True)]

    def _run_rule(self, updates: list[Update], context: Context) -> frozenset[int]:
        numbers, scalars = self._numbers(updates, context)
        updates = with_totals(updates, numbers, context.masks, self.dtype)
        self._plans.follow(self.settings.snapshot)
        left = self._run_kernels(updates, numbers)
        written: frozenset[int] = frozenset()
        if self.groups.members and native.should_branch(updates[0].parameter.variable):
            self._run_unless_held(left, numbers)
        else:
            written = self._run_plainly(left, numbers, context.averages)
        for name, variable in self.scalars.items():
            native.write(variable, scalars[name])
        return written

    def _numbers(self, updates: list[Update], context: Context) -> tuple[StepNumbers, State]:
        rule, dtype, count = self.settings.rule, self.dtype, self.update_count()
        number = native.placed(native.tensor(count + 1, dtype), self._counter)
        rate = native.tensor(self.outside.get_rate(context), dtype)
        stored = {name: native.read(variable) for name, variable in self.scalars.items()}
        step, scales = (
            Step(rule.step_rate(rate, number - 1), number, count, stored),
            self.groups.of_sets(),
        )
        scalars = with_survey(rule, step, updates, scales, dtype)
        preparation = Preparation(rule, step, scalars, self._weight_decay(count), self.notices)
        return preparation.numbers(scales, dtype)

    def _weight_decay(self, updates: Tensor) -> Tensor | None:
        decay, cls = self.settings.weight_decay, type(self.settings.rule)
        is_number = isinstance(decay, int | float)
        # A rule from elsewhere that decays for itself may have the plain number built in.
        if is_number and native.is_tracing() and not overrides(cls, "decay_share"):
            return self.compiled.number("weight_decay", float(decay), self.dtype)
        if decay is None or (is_number and not decay):
            return None
        return current_value(decay, updates, self.dtype)

    def _run_kernels(self, updates: list[Update], numbers: StepNumbers) -> list[Update]:
        """Returns the other updates, with their rows merged."""
        by_rows = [update for update in updates if isinstance(update.gradient, CheckedRows)]
        by_rows += rows.of_half_size_weights(updates, self.settings)
        if not by_rows:
            return updates
        plans = Plans() if native.is_tracing() else self._plans  # a trace is kept by its function
        plan = rows.plan_for(by_rows, numbers, self.settings, plans, self.notices)
        plan.run(by_rows, numbers)
        refusals = dict(zip([u.parameter for u in by_rows], plan.refusals, strict=True))
        for parameter, refusal in refusals.items():
            self._note_refusal(parameter, refusal)
        left = [update for update in updates if refusals.get(update.parameter, True)]
        if not any(plan.refusals):
            return left
        pairs = merged(
            [(u.gradient, u.parameter.variable) for u in left], self.settings.jit_compile
        )
        return [u._replace(gradient=sums) for u, (sums, _) in zip(left, pairs, strict=True)]

    def _note_refusal(self, parameter: Parameter, refusal: str | None) -> None:
        self._refusals[parameter], table = refusal, parameter.variable
        may_be_slow = refusal and parameter.is_table and id(table) not in self.notices.slow_paths
        if may_be_slow and (reason := native.table_sized_work(table, has_kernel=False)):
            self.notices.slow_path(table, reason)

    def _run_plainly(
        self, updates: list[Update], numbers: StepNumbers, averages: SharedAverages | None
    ) -> frozenset[int]:
        settings, warn = self.settings, self.notices.warn
        # `use_ema` may move the weights once more, after the rule's pass.
        if averages and (settings.ema or averages.jit_compile != settings.jit_compile):
            averages = None
        left, written = dense.run_fused(updates, numbers, averages, settings, self._plans, warn)
        for update in run_joined(left, numbers, settings, self._plans):
            is_by_rows = isinstance(update.gradient, TouchedRows)
            run = update.run_on_rows if is_by_rows else update.run_densely
            run(update.formula(settings), update.step(numbers, update.parameter.dtype))
        return written

    def _run_unless_held(self, updates: list[Update], numbers: StepNumbers) -> None:
        """Each set in a branch of its own, in place of a choice between old and new values."""
        by_set = defaultdict(list)
        for update in updates:
            by_set[update.parameter.set].append(update)
        for place, own in by_set.items():
            step = numbers.of_set(place, self.dtype)
            shared = dict(step.shared)
            moves = shared.pop(RATE_SCALE) != 0
            run = partial(self._run_plainly, own, StepNumbers(replace(step, shared=shared)), None)
            native.run_if(moves, run, [v for p, *_ in own for v in p.columns()])

    def update_count(self) -> Tensor:
        calls, steps = native.read_counter(self._counter), self.settings.accumulation_steps
        return calls // steps if steps else calls

    def call_counter(self) -> Variable:
        return self._counter

    def calls_per_update(self) -> int:
        return int(self.settings.accumulation_steps or 1)

    def loss_scale_factor(self) -> float | None:
        return self.settings.loss_scale_factor

    def accumulators(self) -> dict[int, Variable]:
        return self.accumulation.sums if self.accumulation else {}

    def rates(self) -> list[Rate]:
        return [self.rate]

    def get_rate(self, context: Context) -> Tensor:
        return self.rate.at(context)

    def set_rate(self, value: Any, context: Context) -> None:
        self.rate.set(value, context)

    def tables(self) -> list[Variable]:
        return [parameter.variable for parameter in self.parameters.values() if parameter.is_table]

    def moving_tables(self) -> list[Parameter]:
        """Those that have had an update, and are neither frozen nor held."""
        scales = self.groups.of_sets()
        tables = [p for p in self._refusals if p.is_table and p.variable.trainable]
        return [table for table in tables if not scales or scales.rate[table.set] != 0]

    def quiet_tables(self) -> list[Variable]:
        if self.settings.ema and self.settings.ema.overwrite_frequency:
            return []
        return [table for table in self.tables() if table.constraint is None]

    def table_paths(self) -> list[TablePath]:
        def path_of(parameter: Parameter) -> TablePath:
            if parameter not in self._refusals:
                return TablePath(parameter.variable, "unknown", "it has had no update yet")
            reason = self._refusals[parameter]
            return TablePath(parameter.variable, "rows" if reason else "kernel", reason)

        return [self._as_seen_here(path_of(p)) for p in self.parameters.values() if p.is_table]
