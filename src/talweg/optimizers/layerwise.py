"""What the Model Garden's own optimizers share: decay and adaptation by name pattern."""

from collections.abc import Sequence
from typing import Any, ClassVar

from talweg._core import checks
from talweg._core.paths import no_match_message, path_matches
from talweg.backend import Tensor, Variable, native
from talweg.engine import Step
from talweg.engine.step import Traits
from talweg.optimizers.decay_patterns import PatternsOrMethod
from talweg.optimizers.legacy import LegacyRule


def norm(x: Tensor) -> Tensor:
    return native.sqrt(native.total(x * x))


class DecayByPattern(LegacyRule):
    """`weight_decay_rate` is another name for `weight_decay`."""

    exclude_from_weight_decay: Any = PatternsOrMethod()
    _exclude_from_weight_decay_argument: list[str] | None

    def set_decay(self, rate: float, excluded: Sequence[str] | None) -> None:
        rate = checks.non_negative("weight_decay_rate", rate)
        if rate and self.weight_decay not in (None, rate):
            checks.reject("weight_decay", self.weight_decay, "left out beside `weight_decay_rate`")
        self.weight_decay: Any = rate or self.weight_decay
        self.exclude_from_weight_decay = excluded

    @property
    def weight_decay_rate(self) -> float:
        return float(self.weight_decay or 0.0)

    @weight_decay_rate.setter
    def weight_decay_rate(self, value: float) -> None:
        self.weight_decay = value

    def _accept_setting(self, name: str, old: Any) -> None:
        if name in ("include_in_weight_decay", "exclude_from_layer_adaptation"):
            self.__dict__[name] = checks.patterns(name, getattr(self, name))
        super()._accept_setting(name, old)

    def _check_exclusions(self, variables: list[Variable]) -> None:
        super()._check_exclusions(variables)
        for pattern in self._exclude_from_weight_decay_argument or ():
            if not any(path_matches(variable, [pattern]) for variable in variables):
                subject = f"In `exclude_from_weight_decay`, {pattern!r}"
                self._notices.warn(no_match_message(subject, variables))

    def traits(self, variable: Variable) -> Traits:
        excluded = path_matches(variable, self._exclude_from_weight_decay_argument)
        return super().traits(variable) | {"decays": not excluded}


class LayerwiseRule(DecayByPattern):
    """Scales each tensor's step by the norm of its weight, and has the decay inside that step."""

    whole_tensor_need: ClassVar[str | None] = "the norm of each whole weight and of its step"
    exclude_from_layer_adaptation: list[str] | None

    def traits(self, variable: Variable) -> Traits:
        patterns = self.exclude_from_layer_adaptation or self._exclude_from_weight_decay_argument
        return super().traits(variable) | {"adapts": not path_matches(variable, patterns)}

    def decay_share(self, weight_decay: Tensor, step: Step) -> None:
        return None

    def with_decay(self, direction: Tensor, weight: Tensor, step: Step) -> Tensor:
        return step.with_decay(direction, weight)

    def adapted_rate(self, weight: Tensor, direction: Tensor, step: Step, trust: float) -> Tensor:
        if not step.traits["adapts"]:
            return step.learning_rate
        size, length = norm(weight), norm(direction)
        ratio = native.where((size > 0) & (length > 0), trust * size / length, 1.0)
        return step.learning_rate * ratio
