"""One real update by a rule."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from talweg._core import keras_private
from talweg.backend import Tensor, native
from talweg.engine import ema
from talweg.engine.caution import cautious
from talweg.engine.constraints import RowConstraints
from talweg.engine.context import Context
from talweg.engine.dense_steps import DenseSteps
from talweg.engine.gradients import CheckedRows, TouchedRows, along_rows
from talweg.engine.parameter import BoundRule, Update
from talweg.engine.released_hooks import overrides, own_stage
from talweg.engine.row_steps import RowSteps
from talweg.engine.rule import Rule, current_value
from talweg.engine.step import DECAY_SHARE, WEIGHT_DECAY, State, Step


class RuleSteps:
    """Held by the `RuleOptimizer` whose updates it makes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._dense = DenseSteps(optimizer, self._whole_rule, optimizer._notices.warn)
        self.rows, self.constraints = RowSteps(optimizer), RowConstraints(optimizer)

    def forget(self) -> None:
        self._dense.forget()
        self.rows.forget()

    def update(self, updates: list[Update], context: Context) -> frozenset[int]:
        """In Keras's order: clip, decay, rule, average, constrain. Returns what was fused."""
        optimizer = self._optimizer
        overwritten = [u for u in updates if u.parameter.is_overwritten]
        updates = [self._constrained(u, context) for u in updates if not u.parameter.is_overwritten]
        written = self._run_rule(updates, context) if updates else frozenset()
        for update in overwritten:
            native.write(update.parameter.variable, update.overwriting_value())
        if optimizer.use_ema:
            count = optimizer._update_count()
            ema.update_averages(optimizer, optimizer._parameters, count, context.frozen)
        for update in updates:
            variable = update.parameter.variable
            if variable.constraint is not None and update.constraint is None:
                native.write(variable, variable.constraint(variable))
        if tables := [u.parameter.variable for u in updates if u.constraint is not None]:
            self.constraints.pass_over_if_due(tables, optimizer._update_count())
        return written

    def _constrained(self, update: Update, context: Context) -> Update:
        """If nothing else moves the other rows, they go on meeting the constraint."""
        table = update.parameter.variable
        if not (update.parameter.is_table and self.constraints.has(table)):
            return update
        moves_all_rows = context.moves_all_rows or self._optimizer.use_ema
        return update if moves_all_rows else update._replace(constraint=table.constraint)

    def _run_rule(self, updates: list[Update], context: Context) -> frozenset[int]:
        optimizer, averages = self._optimizer, context.averages
        given = [update.gradient for update in updates]
        if (gradients := optimizer.clipped(given)) is not given:
            updates = [u._replace(gradient=g) for u, g in zip(updates, gradients, strict=True)]
        # `use_ema` may move the weights once more, after the rule's pass.
        if averages and (optimizer.use_ema or averages.jit_compile != optimizer.jit_compile):
            averages = None
        step = self._next_step(updates, context)
        step_in = cache(step.astype)
        if by_rows := [u for u in updates if isinstance(u.gradient, CheckedRows)]:
            updates = [u for u in updates if not isinstance(u.gradient, CheckedRows)]
            updates += self.rows.take(by_rows, step_in("float32"), self._rule_of)
        left, written = self._dense.take(updates, step_in, averages)
        for update in left:
            update.run(self._rule_of(update, step_in(update.parameter.dtype)), step.updates)
        for name, variable in optimizer._scalars.items():
            native.write(variable, step.shared[name])
        return written

    def _rule_of(self, update: Update, step: Step) -> BoundRule:
        rule = partial(
            self._whole_rule, replace(step, traits=update.parameter.traits), update.is_lazy
        )
        if (constraint := update.constraint) is None:
            return rule

        def constrained(gradient: Tensor, weight: Tensor, state: State) -> tuple[Tensor, State]:
            weight, state = rule(gradient, weight, state)
            return constraint(weight), state

        return constrained

    def _next_step(self, updates: list[Update], context: Context) -> Step:
        optimizer = self._optimizer
        dtype, count = optimizer._widest_dtype, optimizer._update_count()
        counter = keras_private.call_counter(optimizer)
        number = native.placed(native.tensor(count + 1, dtype), counter)
        rate = native.tensor(own_stage(optimizer)._get_rate(context), dtype)
        scalars = {name: native.read(variable) for name, variable in optimizer._scalars.items()}
        step = Step(optimizer.step_rate(rate, number - 1), number, count, dict(scalars))
        if type(optimizer).survey is not Rule.survey:
            for name, value in self._surveyed(updates, step):
                scalars[name] = scalars.get(name, 0.0) + native.tensor(value, dtype)
        step = replace(step, shared=optimizer.prepare(scalars, step))
        self._check_names("prepare", "scalars", optimizer._scalars, step.shared, may_add=True)
        if optimizer.weight_decay is None:
            return step
        return replace(step, shared=step.shared | self._decay(step, dtype))

    def _surveyed(self, updates: list[Update], step: Step) -> list[tuple[str, Tensor]]:
        """A table is surveyed on its touched rows alone, as those are all that the rule sees."""
        found = []
        for parameter, gradient, mask, _ in updates:
            ids = None
            if isinstance(gradient, TouchedRows):
                ids, gradient = gradient
                mask = along_rows(ids < parameter.shape[0], len(parameter.shape))
            state = parameter.read_state(ids)
            if mask is not None and (parameter.is_table or ids is not None):
                state = {name: native.where(mask, x, 0.0) for name, x in state.items()}
            own_step = replace(step.astype(parameter.dtype), traits=parameter.traits)
            found += self._optimizer.survey(gradient, state, own_step).items()
        return found

    def _decay(self, step: Step, dtype: str) -> State:
        optimizer, decay = self._optimizer, self._optimizer.weight_decay
        is_number = isinstance(decay, int | float)
        # A rule from elsewhere that decays for itself may have the plain number built in.
        if is_number and native.is_tracing() and not overrides(type(optimizer), "decay_share"):
            value = optimizer._settings.number("weight_decay", float(decay), dtype)
        elif is_number and not decay:
            return {}
        else:
            value = current_value(decay, step.updates, dtype)
        share = optimizer.decay_share(value, step)
        return {WEIGHT_DECAY: value} if share is None else {DECAY_SHARE: share}

    def _whole_rule(
        self, step: Step, is_lazy: bool, gradient: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State]:
        optimizer, slots = self._optimizer, set(state)
        if step.decays and DECAY_SHARE in step.shared:
            weight = weight - weight * step.shared[DECAY_SHARE]
        proposed, state = optimizer.rule(gradient, weight, state, step)
        if state.keys() != slots:
            self._check_names("rule", "slots", slots, state, may_add=False)
        if optimizer.cautious:
            proposed = cautious(weight, proposed, gradient, is_lazy)
        return proposed, state

    def _check_names(self, method: str, kind: str, wanted: Any, given: Any, may_add: bool) -> None:
        if set(wanted) - set(given) or (set(given) - set(wanted) and not may_add):
            raise ValueError(
                f"`{type(self._optimizer).__name__}.{method}` must return a value for each of its "
                f"{kind}, {sorted(wanted)}. Received: {sorted(given)}"
            )
