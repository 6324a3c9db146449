"""The base class that runs a rule."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, Unpack

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.notices import Notices
from talweg._core.serialization import constructor_config, deserialized
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine import tables
from talweg.engine.chain import clipping
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.rate import Rate
from talweg.engine.facade.exclusions import DecayExclusions
from talweg.engine.facade.settings import is_same
from talweg.engine.gradients import (
    CheckedRows,
    Gradient,
    is_sparse,
    map_values,
    rows_or_dense,
    standardize,
)
from talweg.engine.groups import Group
from talweg.engine.options import (
    ELEMENT_WISE_OPTIONS,
    LearningRate,
    Options,
    checked_learning_rate,
    checked_options,
)
from talweg.engine.rule import Rule
from talweg.engine.state.storage import NamedState
from talweg.engine.tables import TablePath, with_slow_paths
from talweg.engine.update import ema
from talweg.engine.update.parameter import Parameter, Update
from talweg.engine.update.rows import merged
from talweg.engine.update.scales import GroupScales
from talweg.engine.update.stage import RuleSteps

_BUILT_IN = ("lazy", "state_dtype", "gradient_accumulation_steps")


class RuleOptimizer(Rule):
    """The base class of an optimizer that is written as one pure function, its rule.

    A subclass keeps each constructor argument as an attribute of the same name, declares its state
    in `slots`, and gives its update in `rule`. The base runs the rule on whole variables, or on the
    touched rows of tables. It also supplies the shared options, the config and saving. The page
    "Your own rule" of the manual has the details.

    Args:
        learning_rate: A number, a schedule, or a function without arguments. The rule finds its
            current value in `step.learning_rate`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> class SignDescent(talweg.engine.RuleOptimizer):
        ...     def rule(self, gradient, weight, state, step):
        ...         return weight - step.learning_rate * talweg.engine.native.sign(gradient), state
        >>> weight = keras.Variable([1.0, 1.0])
        >>> SignDescent(0.25).apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> weight.numpy().tolist()
        [0.75, 1.25]
    """

    lazy_by_default: ClassVar[bool] = False

    def __init__(self, learning_rate: LearningRate, **options: Unpack[Options]) -> None:
        given = self.option_defaults() | checked_options(options)
        groups = given.pop("groups", None)
        if (decay := given.pop("decay", None)) is not None:  # Keras ignores it too
            Notices().warn(
                f"{type(self).__name__} ignores decay={decay!r}. Did you mean `weight_decay`, or "
                "`schedules.InverseTimeDecay` as the learning rate?"
            )
        own = {name: given.pop(name) for name in self.option_defaults()}
        self._check_element_wise(own)
        rate = checked_learning_rate(learning_rate)
        with native.constants_in(keras.config.floatx()):
            super().__init__(learning_rate=rate, **given)
        self.lazy, self.cautious = own["lazy"], own["cautious"]
        self.state_dtype, self.jit_compile = own["state_dtype"], own["jit_compile"]
        self._steps = RuleSteps(self)
        self._exclusions = DecayExclusions()
        self._groups = GroupScales(self, groups, self._notices)
        self._parameters: list[Parameter] = []
        self._rate = Rate(self, keras.Optimizer.learning_rate, self._update_count, self._settings)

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
    def groups(self) -> tuple[Group, ...]:
        """This optimizer's copies of its `talweg.groups.Group`s, whose scales can be set."""
        return self._groups.members

    @groups.setter
    def groups(self, groups: Any) -> None:
        if self.built:
            raise ValueError(
                "`groups` cannot be replaced once the optimizer is built; set the scales of "
                f"`optimizer.groups[i]` instead. Received: groups={groups!r}"
            )
        self._groups = GroupScales(self, groups, self._notices)

    @classmethod
    def _more_keywords(cls) -> list[str]:
        return list(Options.__annotations__)

    def _check_element_wise(self, options: dict[str, Any]) -> None:
        for name in ELEMENT_WISE_OPTIONS:
            if self.whole_tensor_need and options.get(name):
                raise ValueError(
                    f"`{name}` needs an element-wise rule, and {type(self).__name__} needs "
                    f"{self.whole_tensor_need}. Received: {name}={options[name]!r}"
                )

    def _accept_setting(self, name: str, old: Any) -> None:
        value = getattr(self, name)
        if not (name == "weight_decay" and (callable(value) or isinstance(value, keras.Variable))):
            self.__dict__.update(checked_options({name: value}))
        self._check_element_wise({name: value})
        if not self.built or is_same(old, getattr(self, name)) or name == "weight_decay":
            return
        if name in _BUILT_IN or (name == "use_ema" and not keras_private.ema_averages(self)):
            self._refuse_after_build(name)
        for parameter in self._parameters:
            traits = self.traits(parameter.variable)
            if not parameter.has_room_for(self.slots_of(parameter.variable, traits)):
                self._refuse_after_build(name)
        self.refresh_traits()

    def _update_count(self) -> Tensor:
        calls = native.read_counter(self._call_counter())
        steps = self.gradient_accumulation_steps
        return calls // steps if steps else calls

    def _call_counter(self) -> Variable:
        return keras_private.call_counter(self)

    def _calls_per_update(self) -> int:
        return int(self.gradient_accumulation_steps or 1)

    def _accumulators(self) -> dict[int, Variable]:
        return keras_private.accumulators(self)

    def _rates(self) -> list[Rate]:
        return [self._rate]

    def _get_rate(self, context: Context) -> Tensor:
        return self._rate.at(self._own_context(context))

    def _set_rate(self, value: Any, context: Context) -> None:
        self._rate.set(value, self._own_context(context))

    def stored_variables(self) -> list[Variable]:
        # The scales are stored by name, so that the positions stay those of Keras's optimizers.
        scales = {id(self._rate.scale_variable), id(self._groups.variable)}
        return [variable for variable in self.variables if id(variable) not in scales]

    def named_state(self) -> NamedState:
        return self._rate.named_state() | self._groups.named_state()

    def load_named_state(self, state: NamedState) -> None:
        self._rate.load_named_state(state)
        self._groups.load_named_state(state)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Spare some variables the weight decay. Call it before the optimizer is built.

        Args:
            var_list: The variables to spare.
            var_names: Regular expressions, which are searched in each variable's name, not in its
                whole path. The variables that match one are spared too.
        """
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self._exclusions = DecayExclusions(names, list(var_list or ()))

    def tables(self) -> list[Variable]:
        return [parameter.variable for parameter in self._parameters if parameter.is_table]

    def _tables_moved_by_rows(self) -> list[Variable]:
        if self.use_ema and self.ema_overwrite_frequency:
            return []
        return [table for table in self.tables() if table.constraint is None]

    def build_state(self, variables: list[Variable]) -> None:
        self._adopt(variables)
        self._scalars = {
            name: self.add_variable(
                (), keras.initializers.Constant(initial), self._widest_dtype, name=name
            )
            for name, initial in self.scalars().items()
        }
        self._rate.add_scale_variable(self)
        self._groups.add_variable(self._widest_dtype)
        if self.gradient_accumulation_steps:
            self._accumulation = Accumulation(self, self._parameters)
        self.check_tables(variables)
        self._check_exclusions(self._all_variables())

    def _adopt(self, variables: list[Variable]) -> None:
        """Give variables their parameters and slots, after those that the optimizer has."""
        new = [Parameter(v, working_dtype(v), tables.is_table(v, self.lazy), {}) for v in variables]
        self._parameters = [*self._parameters, *new]
        self._by_id = {id(parameter.variable): parameter for parameter in self._parameters}.get
        self.refresh_traits()
        sets = self._groups.sort([p.variable for p in self._parameters], self._all_variables())
        for parameter, place in zip(self._parameters, sets, strict=True):
            parameter.set = place
        trained = [p for p in new if not p.is_overwritten]
        wanted = [self.slots_of(p.variable, p.traits) for p in trained]
        for place, name in self._in_stored_order(wanted):
            trained[place].add_slot(self, name, wanted[place][name])
        native.share_rows([parameter.variable for parameter in new if parameter.is_table])

    def _in_stored_order(self, slots: Sequence[Collection[str]]) -> list[tuple[int, str]]:
        """From each variable's slot names to the order of all, as (the variable's place, name)."""
        names = dict.fromkeys(name for own in slots for name in own)
        separate = [(name,) for name in names if name not in self.interleaved_slots]
        return [
            (place, name)
            for together in (self.interleaved_slots, *separate)
            for place, own in enumerate(slots)
            for name in together
            if name in own
        ]

    def start_state(self) -> None:
        super().start_state()
        self._steps.constraints.start()

    def check_tables(self, variables: list[Variable]) -> None:
        if self.lazy and not self.tables():
            self._notices.warn(tables.no_table_message(variables, self.lazy))

    def _check_exclusions(self, variables: list[Variable]) -> None:
        for message in self._exclusions.complaints(variables):
            self._notices.warn(message)

    def refresh_traits(self) -> None:
        self._steps.forget()
        excluded = self._exclusions.resolve([p.variable for p in self._parameters])
        for parameter, is_excluded in zip(self._parameters, excluded, strict=True):
            parameter.traits = self.traits(parameter.variable)
            if is_excluded:
                parameter.traits["decays"] = False

    def _parameter_of(self, variable: Variable) -> Parameter:
        return self._by_id(id(variable)) or self._parameters[self._position(variable)]

    def _receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        pairs = [(self._received(g, self._parameter_of(v)), v) for g, v in pairs]
        return pairs if may_repeat and not self._needs_sums() else merged(pairs, self.jit_compile)

    def _needs_sums(self) -> bool:
        """Whether anything reads a table's gradient before the rule does."""
        cls = type(self)
        has_own_hooks = cls.clipped is not Rule.clipped or cls.survey is not Rule.survey
        is_changed = self.loss_scale_factor is not None or clipping.clips(self)
        return bool(has_own_hooks or is_changed or self.gradient_accumulation_steps)

    def _received(self, gradient: Any, parameter: Parameter) -> Any:
        variable = parameter.variable
        if parameter.is_table:
            received = rows_or_dense(gradient, variable, is_table=True)
            if reason := self._slow_path_reason(variable, received):
                self._notices.slow_path(variable, reason)
            else:
                self._notices.slow_paths.pop(id(variable), None)
            return received
        if native.is_dense_like(gradient, parameter.shape, parameter.dtype):
            return gradient
        return standardize(
            gradient, variable, is_sparse(gradient) and self.keeps_stray_rows(variable)
        )

    def keeps_stray_rows(self, variable: Variable) -> bool:
        """Whether a sparse gradient for a variable that is no table is applied lazily."""
        if self.lazy:
            self._notices.warn(tables.not_a_table_message(variable, self.lazy))
        return False

    def _slow_path_reason(self, table: Variable, gradient: Gradient) -> str | None:
        if self.use_ema:
            return "`use_ema` averages every row on every step. Use `MovingAverage` instead."
        if table.constraint is not None and not self._steps.constraints.has(table):
            return (
                "its constraint runs over every row. `NonNeg` need not, nor `MaxNorm`, `UnitNorm` "
                "and `MinMaxNorm` (at `rate=1`) with `axis=1`."
            )
        if isinstance(gradient, CheckedRows):
            return native.table_sized_work(table)
        if getattr(table, "regularizer", None) is not None:
            return (
                "its regularizer gives every row a gradient. Give the layer an "
                "`activity_regularizer` instead, which sees only the rows that are looked up."
            )
        return native.why_dense(table, gradient, self._may_have_scaler)

    def _table_paths(self) -> list[TablePath]:
        def path_of(parameter: Parameter) -> TablePath:
            refusals = self._steps.rows.refusals
            if parameter not in refusals:
                return TablePath(parameter.variable, "unknown", "it has had no update yet")
            reason = refusals[parameter]
            return TablePath(parameter.variable, "rows" if reason else "kernel", reason)

        paths = [path_of(parameter) for parameter in self._parameters if parameter.is_table]
        return with_slow_paths(paths, self._notices)

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        self._settings.note_use()
        gradients = {self._parameter_of(variable): gradient for gradient, variable in pairs}
        if (factor := self.loss_scale_factor) is not None:
            gradients = {
                parameter: g if parameter.is_overwritten else map_values(lambda x: x / factor, g)
                for parameter, g in gradients.items()
            }
        counter = self._call_counter()
        calls = native.read_counter(counter)
        if self.gradient_accumulation_steps:
            context = replace(context, averages=None)
            update = partial(self._steps.update, context=context)
            outcome = Outcome(self._accumulation.run(gradients, calls, update, context))
        else:
            updates = [Update.of(p, g, context.masks) for p, g in gradients.items()]
            outcome = Outcome(True, self._steps.update(updates, context))
        native.write_counter(counter, calls + 1)
        return outcome

    def end_fit(self, variables: list[Variable]) -> None:
        if self.use_ema:
            ema.overwrite_weights(self, variables)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{n: getattr(self, n) for n in self.option_defaults()}}
        config |= constructor_config(self, stop_at=RuleOptimizer)
        if self.groups:
            config["groups"] = [group.get_config() for group in self.groups]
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
