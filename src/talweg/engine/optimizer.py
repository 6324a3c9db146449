"""The base class that runs a rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Self, Unpack

import keras

from talweg._core import keras_private
from talweg._core.notices import is_large
from talweg._core.serialization import constructor_config, deserialized
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine import ema, rounding, tables
from talweg.engine.accumulation import Accumulation
from talweg.engine.base import Pairs
from talweg.engine.caution import cautious
from talweg.engine.dense_steps import DenseSteps
from talweg.engine.exclusions import DecayExclusions
from talweg.engine.gradients import Gradient, TouchedRows, is_sparse, map_values, standardize
from talweg.engine.options import (
    ELEMENT_WISE_OPTIONS,
    LearningRate,
    Options,
    checked_learning_rate,
    checked_options,
)
from talweg.engine.parameter import Parameter, Update
from talweg.engine.rate_scale import RateScale, schedule_of
from talweg.engine.rule import Rule, Slot, current_value, scheduled
from talweg.engine.step import DECAY_SHARE, State, Step
from talweg.engine.storage import NamedState


class RuleOptimizer(Rule):
    """Runs one pure rule: densely, or on the touched rows of tables.

    A subclass keeps each constructor argument as an attribute of the same name, declares its
    state in `slots`, and gives its update in `rule`. Keras's options, `lazy=`, configs and
    saving come with the base.
    """

    lazy_by_default: ClassVar[bool] = False

    def __init__(self, learning_rate: LearningRate, **options: Unpack[Options]) -> None:
        given = self.option_defaults() | checked_options(options)
        own = {name: given.pop(name) for name in self.option_defaults()}
        for name in ELEMENT_WISE_OPTIONS if self.whole_tensor_need else ():
            if own[name]:
                raise ValueError(
                    f"`{name}` needs an element-wise rule, and {type(self).__name__} needs "
                    f"{self.whole_tensor_need}. Received: {name}={own[name]!r}"
                )
        rate = checked_learning_rate(learning_rate)
        with native.constants_in(keras.config.floatx()):
            super().__init__(learning_rate=rate, **given)
        self.lazy, self.cautious = own["lazy"], own["cautious"]
        self.state_dtype, self.jit_compile = own["state_dtype"], own["jit_compile"]
        self.dense_steps = DenseSteps(self, self._whole_rule, self._notices.warn)
        self._exclusions = DecayExclusions()
        self._parameters: list[Parameter] = []
        self._rate_scale = RateScale()

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        """The options that Keras lacks."""
        return {
            "lazy": cls.lazy_by_default,
            "cautious": False,
            "state_dtype": None,
            "jit_compile": "auto",
        }

    @property
    def learning_rate(self) -> Tensor:
        schedule = schedule_of(self)
        if schedule is None:
            return super().learning_rate
        # Keras would pass the number of micro-batches.
        return self._rate_scale.times(scheduled(schedule, self._update_count()))

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        self.set_learning_rate(value)

    def set_learning_rate(self, value: LearningRate) -> None:
        """Under a schedule, a number scales the schedule so that it gives that rate now."""
        schedule = schedule_of(self)
        if schedule is None or not self._rate_scale.set(value, lambda: schedule(self.iterations)):
            keras.optimizers.Optimizer.learning_rate.fset(self, value)

    def stored_variables(self) -> list[Variable]:
        # Stored by name, so that the positions stay those of Keras's optimizers.
        return [v for v in self.variables if v is not self._rate_scale.variable]

    def named_state(self) -> NamedState:
        return self._rate_scale.named_state()

    def load_named_state(self, state: NamedState) -> None:
        self._rate_scale.load_named_state(state)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Spare variables, and those whose name matches a pattern. Call it before the build."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self._exclusions = DecayExclusions(names, list(var_list or ()))

    def tables(self) -> list[Variable]:
        return [parameter.variable for parameter in self._parameters if parameter.is_table]

    def quiet_tables(self) -> list[Variable]:
        if self.use_ema and self.ema_overwrite_frequency:
            return []
        return [table for table in self.tables() if table.constraint is None]

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        if name == "gradient_accumulator":  # Keras would sum in half precision
            return self.add_slot(reference_variable, name)
        return super().add_variable_from_reference(reference_variable, name, initializer)

    def build_state(self, variables: list[Variable]) -> None:
        self._parameters = [
            Parameter(v, working_dtype(v), tables.is_table(v, self.lazy), {}) for v in variables
        ]
        self.refresh_traits()
        self._by_id = {id(parameter.variable): parameter for parameter in self._parameters}.get
        trained = [p for p in self._parameters if not p.is_overwritten]
        wanted = [self.slots_of(p.variable, p.traits) for p in trained]
        names = dict.fromkeys(name for slots in wanted for name in slots)
        separate = [(name,) for name in names if name not in self.interleaved_slots]
        for group in (self.interleaved_slots, *separate):
            for parameter, slots in zip(trained, wanted, strict=True):
                for name in filter(slots.__contains__, group):
                    self._add_state(parameter, name, slots[name])
        self._scalars = {
            name: self.add_variable(
                (), keras.initializers.Constant(initial), self._widest_dtype, name=name
            )
            for name, initial in self.scalars().items()
        }
        if schedule_of(self) is not None:
            self._rate_scale.build(self)
        if self.gradient_accumulation_steps:
            self._accumulation = Accumulation(self, self._parameters)
        self.check_tables(variables)
        native.share_rows(self.tables())

    def check_tables(self, variables: list[Variable]) -> None:
        if self.lazy and not self.tables():
            self._notices.warn(tables.no_table_message(variables, self.lazy))

    def refresh_traits(self) -> None:
        self.dense_steps.forget()
        excluded = self._exclusions.resolve([p.variable for p in self._parameters])
        for parameter, is_excluded in zip(self._parameters, excluded, strict=True):
            parameter.traits = self.traits(parameter.variable)
            if is_excluded:
                parameter.traits["decays"] = False

    def _add_state(self, parameter: Parameter, name: str, slot: Slot) -> None:
        is_narrow = self.state_dtype and slot.shape is None and not slot.exact

        def add(dtype: str | None) -> Variable:
            initial = slot.initial
            if dtype == rounding.BITS:
                initial = int(rounding.converted(initial, rounding.BITS))
            return self.add_slot(parameter.variable, name, initial, slot.shape, dtype)

        if is_narrow and parameter.is_table:
            parameter.slots[name] = native.add_integer_rows(add, rounding.BITS, self.state_dtype)
        else:
            parameter.slots[name] = add(self.state_dtype if is_narrow else None)
        parameter.narrow += [name] if is_narrow else []

    def apply_pairs(self, pairs: Pairs) -> None:
        # Every gradient is checked before the first write, so that an error loses nothing.
        gradients = {}
        for gradient, variable in pairs:
            parameter = self._by_id(id(variable)) or self._parameters[self.position(variable)]
            if parameter in gradients:
                raise ValueError(f"{variable!r} has two gradients in one call; sum them first.")
            gradients[parameter] = self._received(gradient, parameter)
        if self.gradient_accumulation_steps:
            calls = native.read_counter(keras_private.call_counter(self))
            self._accumulation.run(gradients, calls, self.run_if, self._update)
        else:
            self._update([Update.of(p, gradient) for p, gradient in gradients.items()])
        self._count_call()

    def _received(self, gradient: Any, parameter: Parameter) -> Gradient:
        variable, is_table = parameter.variable, parameter.is_table
        if is_table or not native.is_dense_like(gradient, parameter.shape, parameter.dtype):
            keeps_rows = is_table or (is_sparse(gradient) and self.keeps_stray_rows(variable))
            gradient = standardize(gradient, variable, keeps_rows)
        is_watched = is_table and is_large(variable)
        if is_watched and (reason := self._slow_path_reason(variable, gradient)):
            self._notices.slow_path(variable, reason)
        if self.loss_scale_factor is None or parameter.is_overwritten:
            return gradient
        return map_values(lambda values: values / self.loss_scale_factor, gradient)

    def keeps_stray_rows(self, variable: Variable) -> bool:
        """Whether a sparse gradient for a variable that is no table is applied lazily."""
        if self.lazy:
            self._notices.warn(tables.not_a_table_message(variable, self.lazy))
        return False

    def _slow_path_reason(self, table: Variable, gradient: Gradient) -> str | None:
        if self.use_ema:
            return "`use_ema` averages every row on every step. Use `MovingAverage` instead."
        if table.constraint is not None:
            return "its constraint runs over every row. Constrain the layer's output instead."
        if not isinstance(gradient, TouchedRows):
            return native.why_dense()
        return native.table_sized_work(table)

    def _update(self, updates: list[Update]) -> None:
        """One real update, in Keras's order: clip, decay, rule, average, constrain."""
        for update in [u for u in updates if u.parameter.is_overwritten]:
            native.write(update.parameter.variable, update.overwriting_value())
        updates = [u for u in updates if not u.parameter.is_overwritten]
        given = [update.gradient for update in updates]
        if (gradients := self.clipped(given)) is not given:
            updates = [u._replace(gradient=g) for u, g in zip(updates, gradients, strict=True)]
        step = self._next_step(updates)
        step_in = cache(step.astype)
        for update in self.dense_steps.take(updates, step_in):
            own_step = replace(step_in(update.parameter.dtype), traits=update.parameter.traits)
            update.run(partial(self._whole_rule, own_step, update.is_lazy), step.updates)
        for name, variable in self._scalars.items():
            native.write(variable, step.shared[name])
        if self.use_ema:
            ema.update_averages(self, self._parameters, step.updates)
        for update in updates:
            variable = update.parameter.variable
            if variable.constraint is not None:
                native.write(variable, variable.constraint(variable))

    def _next_step(self, updates: list[Update]) -> Step:
        dtype, count = self._widest_dtype, self._update_count()
        number = native.placed(native.tensor(count + 1, dtype), keras_private.call_counter(self))
        rate = self.step_rate(native.tensor(self.learning_rate, dtype), number - 1)
        scalars = {name: native.read(variable) for name, variable in self._scalars.items()}
        step = Step(rate, number, count, dict(scalars))
        for parameter, gradient, _ in updates if type(self).survey is not Rule.survey else ():
            found = self.survey(gradient, parameter.read_state(), step.astype(parameter.dtype))
            for name, value in found.items():
                scalars[name] = scalars.get(name, 0.0) + native.tensor(value, dtype)
        step = replace(step, shared=self.prepare(scalars, step))
        if not self.weight_decay:
            return step
        share = self.decay_share(current_value(self.weight_decay, count, dtype), step)
        return step if share is None else replace(step, shared=step.shared | {DECAY_SHARE: share})

    def _whole_rule(
        self, step: Step, is_lazy: bool, gradient: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State]:
        if step.decays and DECAY_SHARE in step.shared:
            weight = weight - weight * step.shared[DECAY_SHARE]
        proposed, state = self.rule(gradient, weight, state, step)
        return cautious(weight, proposed, gradient, is_lazy) if self.cautious else proposed, state

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{n: getattr(self, n) for n in self.option_defaults()}}
        config |= constructor_config(self, stop_at=RuleOptimizer)
        if exclusions := self._exclusions.get_config():
            config["decay_exclusions"] = exclusions
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        exclusions = DecayExclusions(**config.pop("decay_exclusions", {}))
        optimizer = cls(**deserialized(config, custom_objects))
        optimizer._exclusions = exclusions
        return optimizer
