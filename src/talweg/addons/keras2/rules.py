"""What makes one of talweg's rules an optimizer of Addons."""

from typing import Any, cast

import keras

from talweg._core import checks
from talweg._core.keras_hooks.twins import twin
from talweg._core.subclasses import overrides
from talweg._core.variables import working_dtype
from talweg.addons.keras2.growing import RuleGrowth
from talweg.addons.keras2.methods import LegacyMethods, with_legacy_moments
from talweg.addons.keras2.numbers import Hyper, Number, Reading, as_source, may_vary
from talweg.backend import Tensor, Variable, native
from talweg.engine import State, Step
from talweg.engine.chain.rate import current_value

_MOMENTA = ("beta_1", "beta_2", "momentum")
_IS_TWIN = {"_is_twin": True}  # see `Hyper`
_CYCLED = ("beta_1", "momentum")  # one-cycle callbacks set these at every batch


class AddonsRule(LegacyMethods):
    """Listed before a rule's class.

    A rule reads its settings from `self`. So where one varies, the rule runs on a twin of the
    optimizer that has the step's value in its place.
    """

    weight_decay: Any = Hyper(may_vary=True)
    _growth_class = RuleGrowth

    def prepare(self, scalars: State, step: Step) -> State:
        current = self._current_momenta(step)
        prepared = super(AddonsRule, twin(self, current | _IS_TWIN)).prepare(scalars, step)
        return {**prepared, **{f"current_{name}": value for name, value in current.items()}}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        return cast(tuple[Tensor, State], self._at(step).rule(gradient, weight, state, step))

    def idle(self, state: State, steps: Tensor, step: Step) -> Any:
        return self._at(step).idle(state, steps, step)

    def _at(self, step: Step) -> Any:
        current = {
            n: step.shared[f"current_{n}"] for n in _MOMENTA if f"current_{n}" in step.shared
        }
        return super(AddonsRule, twin(self, current | _IS_TWIN))

    def _current_momenta(self, step: Step) -> State:
        dtype, current = working_dtype(step.number), {}
        is_ours = not overrides(type(self), "rule", "prepare")
        for name in filter(lambda name: may_vary(type(self), name), _MOMENTA):
            value = vars(self)[name]
            if callable(value):
                current[name] = native.placed(current_value(value, step.updates, dtype))
            elif name in _CYCLED and is_ours and native.is_tracing():
                current[name] = self._compiled.number(name, float(value), dtype)
        return current

    def set_learning_rate(self, value: Any) -> None:
        source = self._rule_stage.rate.source
        if callable(value):
            super().set_learning_rate(as_source("learning_rate", value))
        elif isinstance(source, Reading) and source.has_variable:
            source.assign(value)
        else:
            super().set_learning_rate(value)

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


class LazyWhenSparse(AddonsRule):
    """Lazy for `embeddings`, and for any other variable whose gradient is sparse."""

    lazy_by_default = True

    def check_tables(self, variables: list[Variable]) -> None:
        """No warning: any variable may yet get a sparse gradient."""

    def keeps_stray_rows(self, variable: Variable) -> bool:
        return bool(self.lazy)
