"""One real update by a rule."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, SharedAverages
from talweg.engine.gradients import CheckedRows, TouchedRows
from talweg.engine.step import DECAY_SHARE, FINAL_SCALE, RATE_SCALE, State, Step
from talweg.engine.update import ema
from talweg.engine.update.constraints import RowConstraints
from talweg.engine.update.dense import DenseSteps
from talweg.engine.update.formula import cautious
from talweg.engine.update.numbers import SetSteps
from talweg.engine.update.parameter import BoundRule, Update
from talweg.engine.update.preparation import check_names, next_steps
from talweg.engine.update.rows import RowSteps


class RuleSteps:
    """Held by the `RuleOptimizer` whose updates it makes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._dense = self._new_dense()
        self.rows, self.constraints = RowSteps(optimizer), RowConstraints(optimizer)

    def _new_dense(self) -> DenseSteps:
        return DenseSteps(self._optimizer, self._whole_rule, self._optimizer._notices.warn)

    def forget(self) -> None:
        self._dense.forget()
        self.rows.forget()

    def update(self, updates: list[Update], context: Context) -> frozenset[int]:
        """In Keras's order: clip, decay, rule, average, constrain. Returns what was fused."""
        optimizer = self._optimizer
        overwritten = [u for u in updates if u.parameter.is_overwritten]
        updates = [self._constrained(u, context) for u in updates if not u.parameter.is_overwritten]
        written: frozenset[int] = frozenset()
        if updates:
            updates = self._clipped(updates)
            steps, scalars = next_steps(optimizer, updates, context)
            left = self._left_by_kernels(updates, steps)
            if optimizer._groups.members and native.should_branch(updates[0].parameter.variable):
                self._run_unless_held(left, steps)
            else:
                written = self._run_plainly(self._dense, left, steps, context.averages)
            for name, variable in optimizer._scalars.items():
                native.write(variable, scalars[name])
        for update in overwritten:
            native.write(update.parameter.variable, update.overwriting_value())
        if optimizer.use_ema:
            count = optimizer._update_count()
            ema.update_averages(optimizer, optimizer._parameters, count, context.frozen)
        for update in updates:
            variable = update.parameter.variable
            if variable.constraint is not None and update.constraint is None:
                self._constrain(variable)
        if tables := [u.parameter.variable for u in updates if u.constraint is not None]:
            self.constraints.pass_over_if_due(tables, optimizer._update_count(), self._constrain)
        return written

    def _constrain(self, variable: Variable) -> None:
        groups, value = self._optimizer._groups, variable.constraint(variable)
        if groups.members:
            scale = groups.of_sets()[0][self._optimizer._parameter_of(variable).set]
            value = native.where(scale == 0, native.cast_like(native.read(variable), value), value)
        native.write(variable, value)

    def _constrained(self, update: Update, context: Context) -> Update:
        """If nothing else moves the other rows, they go on meeting the constraint."""
        table = update.parameter.variable
        if not (update.parameter.is_table and self.constraints.has(table)):
            return update
        moves_all_rows = context.moves_all_rows or self._optimizer.use_ema
        return update if moves_all_rows else update._replace(constraint=table.constraint)

    def _clipped(self, updates: list[Update]) -> list[Update]:
        given = [update.gradient for update in updates]
        if (gradients := self._optimizer.clipped(given)) is given:
            return updates
        return [u._replace(gradient=g) for u, g in zip(updates, gradients, strict=True)]

    def _left_by_kernels(self, updates: list[Update], steps: SetSteps) -> list[Update]:
        by_rows = [u for u in updates if isinstance(u.gradient, CheckedRows)]
        if not by_rows:
            return updates
        dense = [u for u in updates if not isinstance(u.gradient, CheckedRows)]
        return dense + self.rows.take(by_rows, steps, self._rule_of)

    def _run_plainly(
        self,
        dense: DenseSteps,
        updates: list[Update],
        steps: SetSteps,
        averages: SharedAverages | None,
    ) -> frozenset[int]:
        optimizer = self._optimizer
        # `use_ema` may move the weights once more, after the rule's pass.
        if averages and (optimizer.use_ema or averages.jit_compile != optimizer.jit_compile):
            averages = None
        left, written = dense.take(updates, steps, averages)
        for update in left:
            step = steps.of_set(update.parameter.set, update.parameter.dtype)
            is_by_rows = isinstance(update.gradient, TouchedRows)
            run = update.run_on_rows if is_by_rows else update.run_densely
            run(self._rule_of(update, step), steps.updates)
        return written

    def _run_unless_held(self, updates: list[Update], steps: SetSteps) -> None:
        """Each set in a branch of its own, in place of a choice between old and new values."""
        by_set = defaultdict(list)
        for update in updates:
            by_set[update.parameter.set].append(update)
        for place, own in by_set.items():
            step = steps.of_set(place, self._optimizer._widest_dtype)
            shared = dict(step.shared)
            moves = shared.pop(RATE_SCALE) != 0
            own_steps = SetSteps(replace(step, shared=shared))
            variables = [v for p, *_ in own for v in (p.variable, *p.slots.values())]
            native.run_if(
                moves,
                partial(self._run_plainly, self._new_dense(), own, own_steps, None),
                variables,
            )

    def _rule_of(self, update: Update, step: Step) -> BoundRule:
        step = replace(step, traits=update.parameter.traits)
        return partial(self._whole_rule, step, update.is_lazy, constraint=update.constraint)

    def _whole_rule(
        self,
        step: Step,
        is_lazy: bool,
        gradient: Tensor,
        weight: Tensor,
        state: State,
        constraint: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, State]:
        optimizer, decayed, scale = self._optimizer, weight, step.shared.get(RATE_SCALE)
        if step.decays and DECAY_SHARE in step.shared:
            decayed = weight - weight * step.shared[DECAY_SHARE]
        proposed, new_state = optimizer.rule(gradient, decayed, dict(state), step)
        if new_state.keys() != state.keys():
            check_names(optimizer, "rule", "slots", state, new_state, may_add=False)
        if optimizer.cautious:
            proposed = cautious(decayed, proposed, gradient, is_lazy)
        if FINAL_SCALE in step.shared:
            proposed = proposed + (weight - proposed) * (1 - step.shared[FINAL_SCALE])
        if constraint is not None:
            proposed = constraint(proposed)
        if scale is None:
            return proposed, new_state
        is_held = scale == 0
        kept = {name: native.where(is_held, state[name], new_state[name]) for name in state}
        return native.where(is_held, weight, proposed), kept
