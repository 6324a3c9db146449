"""The base class that runs a rule."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self, Unpack

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keywords import suggestion
from talweg._core.notices import Notices
from talweg._core.serialization import constructor_config, deserialized
from talweg._core.subclasses import overrides
from talweg._core.variables import working_dtype
from talweg.backend import Variable, native
from talweg.engine import tables
from talweg.engine.chain import clipping
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.exclusions import DecayExclusions
from talweg.engine.groups import Group
from talweg.engine.options import (
    ELEMENT_WISE_OPTIONS,
    LearningRate,
    Options,
    checked_learning_rate,
    checked_options,
)
from talweg.engine.rule import Rule
from talweg.engine.state.debts import Debts
from talweg.engine.state.waiting import NamedState
from talweg.engine.update import ema
from talweg.engine.update.missed_steps import has_idle
from talweg.engine.update.parameter import Parameter
from talweg.engine.update.plans import is_same
from talweg.engine.update.scales import GroupScales
from talweg.engine.update.settings import Ema, Settings
from talweg.engine.update.stage import RuleStage

_BUILT_IN = ("lazy", "catch_up", "state_dtype", "gradient_accumulation_steps")


class RuleOptimizer(Rule, RowAwareOptimizer):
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
        self._check_options(own)
        rate = checked_learning_rate(learning_rate)
        with native.constants_in(keras.config.floatx()):
            super().__init__(learning_rate=rate, **given)
        self.lazy, self.cautious = own["lazy"], own["cautious"]
        self.state_dtype, self.jit_compile = own["state_dtype"], own["jit_compile"]
        self.catch_up = own.get("catch_up", False)
        self._exclusions, self._traits = DecayExclusions(), ""
        stored_rate = keras_private.StoredRate(self, keras.Optimizer.learning_rate)
        self._stage = self._rule_stage = RuleStage(self._supplies(), self.name, stored_rate)
        self._set_groups(groups)
        self._configure()

    @property
    def _parameters(self) -> list[Parameter]:
        return list(self._rule_stage.parameters.values())

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        """The options that Keras lacks."""
        return {
            "lazy": cls.lazy_by_default,
            "catch_up": False,
            "cautious": False,
            "state_dtype": None,
            "jit_compile": "auto",
        }

    @property
    def groups(self) -> tuple[Group, ...]:
        """This optimizer's copies of its `talweg.groups.Group`s, whose scales can be set."""
        return self._rule_stage.groups.members

    @groups.setter
    def groups(self, groups: Any) -> None:
        if self.built:
            raise ValueError(
                "`groups` cannot be replaced once the optimizer is built; set the scales of "
                f"`optimizer.groups[i]` instead. Received: groups={groups!r}"
            )
        self._set_groups(groups)

    def _set_groups(self, groups: Any) -> None:
        # A changed scale may let go of a table that was held.
        stage = self._rule_stage
        stage.groups = GroupScales(self.name, groups, self._notices, stage.constraints.after_load)

    @classmethod
    def _suggestion_for(cls, name: str) -> str | None:
        return suggestion(cls, name, Options.__annotations__)

    def _configure(self) -> None:
        cls, limits = type(self), clipping.Limits.of(self)
        has_own_hooks = cls.clipped is not Rule.clipped or cls.survey is not Rule.survey
        is_changed = self.loss_scale_factor is not None or any(limits)
        # The engine passes the decay as a number, unless a rule from elsewhere reads it itself.
        is_decay_read = overrides(cls, "decay_share") or "weight_decay" in self._read_in_updates
        self._rule_stage.settings = Settings(
            rule=self,
            weight_decay=self.weight_decay,
            lazy=self.lazy,
            cautious=self.cautious,
            jit_compile=self.jit_compile,
            ema=Ema(self.ema_momentum, self.ema_overwrite_frequency) if self.use_ema else None,
            loss_scale_factor=self.loss_scale_factor,
            accumulation_steps=self.gradient_accumulation_steps,
            needs_sums=bool(has_own_hooks or is_changed or self.gradient_accumulation_steps),
            keeps_stray_rows=self.keeps_stray_rows,
            position=self._position,
            may_have_scaler=self._may_have_scaler,
            snapshot=self._snapshot(None if is_decay_read else "weight_decay", traits=self._traits),
        )

    def _check_options(self, options: dict[str, Any]) -> None:
        for name in ELEMENT_WISE_OPTIONS:
            if self.whole_tensor_need and options.get(name):
                raise ValueError(
                    f"`{name}` needs an element-wise rule, and {type(self).__name__} needs "
                    f"{self.whole_tensor_need}. Received: {name}={options[name]!r}"
                )
        if options.get("catch_up") and not options.get("lazy"):
            raise ValueError(
                "`catch_up` is for the tables that `lazy` selects, so pass `lazy=True` too. "
                f"Received: catch_up=True, lazy={options.get('lazy')!r}"
            )

    def _accept_setting(self, name: str, old: Any) -> None:
        value = getattr(self, name)
        if not (name == "weight_decay" and (callable(value) or isinstance(value, keras.Variable))):
            self.__dict__.update(checked_options({name: value}))
        self._check_options({"lazy": self.lazy, "catch_up": self.catch_up, name: value})
        if name == "weight_decay" and name in self._read_in_updates:
            self._compiled.change("self.weight_decay", value)  # past the number that follows it
        if not self.built or is_same(old, getattr(self, name)) or name == "weight_decay":
            return
        if name in _BUILT_IN or (name == "use_ema" and not keras_private.ema_averages(self)):
            self._refuse_after_build(name)
        for parameter in self._parameters:
            traits = self.traits(parameter.variable)
            if not parameter.has_room_for(self.slots_of(parameter.variable, traits)):
                self._refuse_after_build(name)
        self.refresh_traits()

    def stored_variables(self) -> list[Variable]:
        # The scales are stored by name, so that the positions stay those of Keras's optimizers.
        scales = {id(self._rule_stage.rate.scale_variable), id(self._rule_stage.groups.variable)}
        return [variable for variable in self.variables if id(variable) not in scales]

    def named_state(self) -> NamedState:
        return self._rule_stage.rate.named_state() | self._rule_stage.groups.named_state()

    def load_named_state(self, state: NamedState) -> None:
        self._rule_stage.rate.load_named_state(state)
        self._rule_stage.groups.load_named_state(state)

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

    def build_state(self, variables: list[Variable]) -> None:
        stage = self._rule_stage
        stage.outside = self._stage.outside
        self._adopt(variables)
        for name, initial in self.scalars().items():
            initializer = keras.initializers.Constant(initial)
            stage.scalars[name] = self.add_variable((), initializer, stage.dtype, name=name)
        stage.rate.add_scale_variable(self)
        stage.groups.add_variable(self, stage.dtype)
        for parameter, average in zip(
            self._parameters, keras_private.ema_averages(self), strict=False
        ):
            parameter.ema_average = average
        if steps := self.gradient_accumulation_steps:
            sums = keras_private.accumulators(self)
            stage.accumulation = Accumulation(steps, sums, stage.tables(), self)
        self.check_tables(variables)
        self._check_exclusions(self._all_variables())

    def _adopt(self, variables: list[Variable]) -> None:
        """Give variables their parameters and slots, after those that the optimizer has."""
        new = [Parameter(v, working_dtype(v), tables.is_table(v, self.lazy), {}) for v in variables]
        stage = self._rule_stage
        stage.parameters |= {id(parameter.variable): parameter for parameter in new}
        stage.weights, stage.dtype = [p.variable for p in self._parameters], self._widest_dtype
        self.refresh_traits()
        sets = stage.groups.sort(stage.weights, self._all_variables(), bool(self.weight_decay))
        for parameter, place in zip(self._parameters, sets, strict=True):
            parameter.set = place
        trained = [p for p in new if not p.is_overwritten]
        wanted = [self.slots_of(p.variable, p.traits) for p in trained]
        for place, name in self._in_stored_order(wanted):
            trained[place].add_slot(self, name, wanted[place][name], self.state_dtype)
        for table in [p for p in new if p.is_table and self.catch_up]:
            table.debts = Debts.added_to(self, table.variable, stage.dtype)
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
        self._rule_stage.watch_tables()

    def _keeps_live_weights(self) -> bool:
        return bool(self.catch_up)

    def check_tables(self, variables: list[Variable]) -> None:
        if self.lazy and not self.tables():
            self._notices.warn(tables.no_table_message(variables, self.lazy))
        if self.catch_up and self.weight_decay is None and not has_idle(type(self)):
            self._notices.warn(
                f"catch_up=True has no effect: {type(self).__name__} has no `idle` for its rule, "
                "so only weight decay could catch up, and there is none."
            )

    def _check_exclusions(self, variables: list[Variable]) -> None:
        for message in self._exclusions.complaints(variables):
            self._notices.warn(message)

    def refresh_traits(self) -> None:
        excluded = self._exclusions.resolve([p.variable for p in self._parameters])
        for parameter, is_excluded in zip(self._parameters, excluded, strict=True):
            parameter.traits = self.traits(parameter.variable)
            if is_excluded:
                parameter.traits["decays"] = False
        self.__dict__["_traits"] = repr([parameter.traits for parameter in self._parameters])
        self._configure()

    def keeps_stray_rows(self, variable: Variable) -> bool:
        """Whether a sparse gradient for a variable that is no table is applied lazily."""
        if self.lazy:
            self._notices.warn(tables.not_a_table_message(variable, self.lazy))
        return False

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
