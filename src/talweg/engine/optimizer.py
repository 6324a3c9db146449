"""The base class that runs a rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, Unpack

import keras

from talweg.backend import Tensor, Variable, native
from talweg.engine import accumulation, clipping, keras_private, tables
from talweg.engine.base import Pairs, RowAwareOptimizer
from talweg.engine.config import constructor_config, deserialized
from talweg.engine.exclusions import DecayExclusions
from talweg.engine.notices import is_large
from talweg.engine.options import LearningRate, Options, checked_learning_rate, checked_options
from talweg.engine.parameter import Parameter, Update
from talweg.engine.rate_scale import RateScale, schedule_of
from talweg.engine.rows import Gradient, TouchedRows, is_sparse, map_values, standardize
from talweg.engine.step import State, Step, Traits
from talweg.engine.storage import NamedState
from talweg.engine.variables import is_overwritten, widest_dtype, working_dtype


class RuleOptimizer(RowAwareOptimizer):
    """Runs one pure rule: densely, or on the touched rows of tables.

    A subclass keeps each constructor argument as an attribute of the same name, declares its
    state in `slots`, and gives its update in `rule`. Keras's options, `lazy=`, configs and
    saving come with the base.
    """

    lazy_by_default: ClassVar[bool] = False
    whole_tensor_need: ClassVar[str | None] = None
    """What the rule needs of a whole tensor; None promises that it is element-wise."""
    interleaved_slots: ClassVar[tuple[str, ...]] = ()
    """Slots stored variable by variable, not slot by slot, to match the files of a Keras class."""

    def __init__(self, learning_rate: LearningRate, **options: Unpack[Options]) -> None:
        lazy = tables.checked_lazy(options.pop("lazy", self.lazy_by_default))
        if lazy:
            self.require_element_wise("lazy", lazy)
        rate = checked_learning_rate(learning_rate)
        with native.constants_in(keras.config.floatx()):
            super().__init__(learning_rate=rate, **checked_options(options))
        self.lazy = lazy
        self._exclusions = DecayExclusions()
        self._parameters: list[Parameter] = []
        self._rate_scale = RateScale()

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        """The options that Keras lacks."""
        return {"lazy": cls.lazy_by_default}

    def require_element_wise(self, option: str, value: Any) -> None:
        if self.whole_tensor_need:
            raise ValueError(
                f"`{option}` needs an element-wise rule, and {type(self).__name__} needs "
                f"{self.whole_tensor_need}. Received: {option}={value!r}"
            )

    def traits(self, variable: Variable) -> Traits:
        """Plain facts about a variable, fixed at the build, for the rule's `step.traits`."""
        return {}

    def slots(self) -> dict[str, float]:
        """The name and initial value of each piece of state that is shaped like a weight."""
        return {}

    def scalars(self) -> dict[str, float]:
        """The name and initial value of each number that all variables share across steps."""
        return {}

    def prepare(self, scalars: State, step: Step) -> State:
        """Compute, once an update, what the rule reads from `step.shared`.

        The result must hold the next value of each of the declared `scalars`.
        """
        return scalars

    def step_rate(self, rate: Tensor, updates: Tensor) -> Tensor:
        """The rate of an update, for an algorithm that has a schedule of its own."""
        return rate

    def decayed(self, weight: Tensor, step: Step) -> Tensor:
        """The weight that the rule gets, unless it is excluded from decay."""
        if not self.weight_decay:
            return weight
        return weight - weight * (self.weight_decay * step.learning_rate)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        """Return the new weight and the new value of every slot, with no side effect."""
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    @property
    def learning_rate(self) -> Tensor:
        schedule = schedule_of(self)
        if schedule is None:
            return super().learning_rate
        # Keras would pass the number of micro-batches.
        return self._rate_scale.times(schedule(self.iterations))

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
            Parameter(
                v,
                working_dtype(v),
                tables.is_table(v, self.lazy),
                self.traits(v) | ({"decays": False} if excluded else {}),
            )
            for v, excluded in zip(variables, self._exclusions.resolve(variables), strict=True)
        ]
        self._widest_dtype = widest_dtype(variables)
        slots = self.slots()
        separate = [(name,) for name in slots if name not in self.interleaved_slots]
        for group in (self.interleaved_slots, *separate):
            for parameter in self._parameters:
                for name in () if is_overwritten(parameter.variable) else group:
                    parameter.slots[name] = self.add_slot(parameter.variable, name, slots[name])
        self._scalars = {
            name: self.add_variable(
                (), keras.initializers.Constant(initial), self._widest_dtype, name=name
            )
            for name, initial in self.scalars().items()
        }
        if schedule_of(self) is not None:
            self._rate_scale.build(self)
        if self.lazy and not self.tables():
            self._notices.warn(tables.no_table_message(variables, self.lazy))

    def apply_pairs(self, pairs: Pairs) -> None:
        # Every gradient is checked before the first write, so that an error loses nothing.
        gradients = {}
        for gradient, variable in pairs:
            parameter = self._parameters[self.position(variable)]
            if parameter in gradients:
                raise ValueError(f"{variable!r} has two gradients in one call; sum them first.")
            gradients[parameter] = self._received(gradient, parameter)
        calls = keras_private.call_counter(self)
        if self.gradient_accumulation_steps:
            self._accumulate(gradients, native.read(calls))
        else:
            self._update([Update.of(p, gradient) for p, gradient in gradients.items()])
        native.write(calls, native.read(calls) + 1)

    def _received(self, raw: Any, parameter: Parameter) -> Gradient:
        variable = parameter.variable
        if self.lazy and not parameter.is_table and is_sparse(raw):
            self._notices.warn(tables.not_a_table_message(variable, self.lazy))
        gradient = standardize(raw, variable, parameter.is_table)
        if parameter.is_table and is_large(variable):
            reason = self._slow_path_reason(variable, gradient)
            if reason:
                self._notices.slow_path(variable, reason)
        if self.loss_scale_factor is None or is_overwritten(variable):
            return gradient
        return map_values(lambda values: values / self.loss_scale_factor, gradient)

    def _slow_path_reason(self, table: Variable, gradient: Gradient) -> str | None:
        if self.use_ema:
            return "`use_ema` averages every row on every step. Use `MovingAverage` instead."
        if self.gradient_accumulation_steps:
            return "an accumulated update visits every row. Use a larger batch instead."
        if table.constraint is not None:
            return "its constraint runs over every row. Constrain the layer's output instead."
        if not isinstance(gradient, TouchedRows):
            return f"its gradient is dense. {native.DENSE_GRADIENT_CURE}"
        return native.table_sized_work(table)

    def _accumulate(self, gradients: dict[Parameter, Gradient], calls: Tensor) -> None:
        steps = self.gradient_accumulation_steps
        accumulators = dict(zip(self._parameters, keras_private.accumulators(self), strict=True))
        accumulation.add(accumulators, gradients)

        def update() -> None:
            self._update(accumulation.means(accumulators, gradients, steps))
            accumulation.clear(accumulators)

        self.run_if((calls + 1) % steps == 0, update)

    def _update(self, updates: list[Update]) -> None:
        """One real update, in Keras's order: clip, decay, rule, average, constrain."""
        for update in updates:
            if is_overwritten(update.parameter.variable):
                update.run(lambda gradient, _, state: (gradient, state))
        updates = [u for u in updates if not is_overwritten(u.parameter.variable)]
        step = self._next_step()
        steps = {dtype: step.astype(dtype) for dtype in {u.parameter.dtype for u in updates}}
        for update in self._clipped(updates):
            parameter = update.parameter
            own_step = replace(steps[parameter.dtype], traits=parameter.traits)
            update.run(partial(self._decay_and_rule, own_step))
        for name, variable in self._scalars.items():
            native.write(variable, step.shared[name])
        if self.use_ema:
            self._update_ema(step.updates)
        for update in updates:
            variable = update.parameter.variable
            if variable.constraint is not None:
                native.write(variable, variable.constraint(variable))

    def _next_step(self) -> Step:
        dtype, updates = self._widest_dtype, native.tensor(self.iterations)
        number = native.tensor(updates + 1, dtype)
        rate = self.step_rate(native.tensor(self.learning_rate, dtype), number - 1)
        step = Step(rate, number, updates)
        stored = {name: native.read(variable) for name, variable in self._scalars.items()}
        return replace(step, shared=self.prepare(stored, step))

    def clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        if self.clipvalue:
            gradients = clipping.clip_each_by_value(gradients, self.clipvalue)
        if self.clipnorm:
            gradients = clipping.clip_each_by_norm(gradients, self.clipnorm)
        if self.global_clipnorm:
            gradients = clipping.clip_by_global_norm(gradients, self.global_clipnorm)
        return gradients

    def _clipped(self, updates: list[Update]) -> list[Update]:
        gradients = self.clipped([update.gradient for update in updates])
        return [u._replace(gradient=g) for u, g in zip(updates, gradients, strict=True)]

    def _decay_and_rule(
        self, step: Step, gradient: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State]:
        weight = self.decayed(weight, step) if step.decays else weight
        return self.rule(gradient, weight, state, step)

    def _update_ema(self, updates: Tensor) -> None:
        """Keras's `use_ema`, clocked by real updates."""
        frequency = self.ema_overwrite_frequency
        for parameter, average in zip(
            self._parameters, keras_private.ema_averages(self), strict=True
        ):
            if average is None:
                continue
            weight = native.tensor(parameter.variable, parameter.dtype)
            momentum = native.tensor(updates > 0, parameter.dtype) * self.ema_momentum
            mean = momentum * native.tensor(average, parameter.dtype) + (1 - momentum) * weight
            native.write(average, mean)
            if frequency:
                due = (updates + 1) % frequency == 0
                native.write(parameter.variable, native.where(due, mean, weight))

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "lazy": self.lazy}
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
