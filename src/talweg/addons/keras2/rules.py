"""What makes one of talweg's rules an optimizer of Addons."""

from typing import Any, cast

import keras

from talweg._core import checks
from talweg._core.variables import working_dtype
from talweg.addons.keras2.growing import Growing
from talweg.addons.keras2.methods import with_legacy_moments
from talweg.addons.keras2.numbers import Hyper, Number, Reading, as_source, may_vary
from talweg.backend import Tensor, Variable, native
from talweg.engine import State, Step
from talweg.engine.chain.context import Context
from talweg.engine.facade.released_hooks import overrides
from talweg.engine.rule import current_value
from talweg.engine.update.parameter import Parameter

_MOMENTA = ("beta_1", "beta_2", "momentum")
_CYCLED = ("beta_1", "momentum")  # one-cycle callbacks set these at every batch


class AddonsRule(Growing):
    """Listed before a rule's class.

    A rule reads its settings from `self`. So where one varies, the rule runs on a twin of the
    optimizer that has the step's value in its place.
    """

    weight_decay: Any = Hyper(may_vary=True)
    _parameters: list[Parameter]

    def prepare(self, scalars: State, step: Step) -> State:
        current = self._current_momenta(step)
        prepared = super(AddonsRule, self._twin(current)).prepare(scalars, step)
        return {**prepared, **{f"current_{name}": value for name, value in current.items()}}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        current = {
            n: step.shared[f"current_{n}"] for n in _MOMENTA if f"current_{n}" in step.shared
        }
        twin: Any = super(AddonsRule, self._twin(current))
        return cast(tuple[Tensor, State], twin.rule(gradient, weight, state, step))

    def _current_momenta(self, step: Step) -> State:
        dtype, current = working_dtype(step.number), {}
        is_ours = not overrides(type(self), "rule", "prepare")
        for name in filter(lambda name: may_vary(type(self), name), _MOMENTA):
            value = vars(self)[name]
            if callable(value):
                current[name] = native.placed(current_value(value, step.updates, dtype))
            elif name in _CYCLED and is_ours and native.is_tracing():
                current[name] = self._settings.number(name, float(value), dtype)
        return current

    def _twin(self, current: State) -> Any:
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), **current, _is_twin=True)
        return twin

    def _set_rate(self, value: Any, context: Context) -> None:
        source = self._rate.source
        if callable(value):
            super()._set_rate(as_source("learning_rate", value), context)
        elif isinstance(source, Reading) and source.has_variable:
            source.assign(value)
        else:
            super()._set_rate(value, context)

    def _accept_setting(self, name: str, old: Any) -> None:
        value = vars(self)[name]
        if isinstance(getattr(type(self), name, None), Hyper) and value is not None:
            check = checks.below_one if name.startswith("beta") else checks.non_negative
            if not (callable(value) and may_vary(type(self), name)):
                check(name, value)
        super()._accept_setting(name, old)
        if isinstance(vars(self)[name], Number):
            self.__dict__[name] = value

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if callable(self.weight_decay):
            config["weight_decay"] = keras.saving.serialize_keras_object(self.weight_decay)
        return {k: float(v) if isinstance(v, Number) else v for k, v in config.items()}

    def _slots_by_place(self) -> dict[int, dict[str, Variable]]:
        return {place: with_legacy_moments(p.slots) for place, p in enumerate(self._parameters)}

    def _legacy_slot_name(self, name: str) -> str:
        return "momentum" if name == "m" else super()._legacy_slot_name(name)

    def _obstacle_to_growth(self) -> str | None:
        if self.use_ema or self.gradient_accumulation_steps:
            return "it has `use_ema` or `gradient_accumulation_steps`"
        return None

    def _grow(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        self._adopt(new)
        seen = [*old, *new]
        exclusions = self._exclusions
        exclusions.positions = [self._position(seen[p]) for p in exclusions.positions]
        self._parameters = sorted(self._parameters, key=lambda p: self._position(p.variable))
        self._adopt([])  # groups and traits go by position
        self._steps.constraints.start()

    def _state_of_weights(self) -> list[Variable]:
        slots = [parameter.slots for parameter in self._parameters]
        return [slots[place][name] for place, name in self._in_stored_order(slots)]


class LazyWhenSparse(AddonsRule):
    """Lazy for `embeddings`, and for any other variable whose gradient is sparse."""

    lazy_by_default = True

    def check_tables(self, variables: list[Variable]) -> None:
        """No warning: any variable may yet get a sparse gradient."""

    def keeps_stray_rows(self, variable: Variable) -> bool:
        return bool(self.lazy)
