"""Addons' decoupled weight decay: `w -= weight_decay * w`, not scaled by the rate."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import keras

from talweg._core import checks, keras_private
from talweg._core.serialization import deserialized, register_as
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer, Step
from talweg.engine.exclusions import path_matches
from talweg.engine.options import LearningRate, checked_learning_rate
from talweg.engine.rule import current_value
from talweg.engine.step import Traits
from talweg.optimizers.legacy import LegacyAdam, LegacySGD

_Optimizer: Any = keras.optimizers.Optimizer if TYPE_CHECKING else object


class DecoupledWeightDecayExtension(keras_private.DecayHook, _Optimizer):
    """Listed before any optimizer's class, decays the weights before each of its updates.

    Args:
        weight_decay: A number, a schedule, or a function without arguments.
        exclude_from_weight_decay: Regular expressions, searched in each variable's path.
    """

    def __init__(
        self, weight_decay: Any, exclude_from_weight_decay: Sequence[str] | None = None, **rest: Any
    ) -> None:
        if "lr" in rest:
            rest["learning_rate"] = rest.pop("lr")
        super().__init__(**rest)
        self.weight_decay = checked_learning_rate(weight_decay, "weight_decay")
        self._exclude_from_weight_decay_argument = checks.patterns(
            "exclude_from_weight_decay", exclude_from_weight_decay
        )
        self._decay_only: frozenset[int] = frozenset()

    def _decays(self, variable: Variable) -> bool:
        if self._decay_only:
            return keras_private.position(self, variable) in self._decay_only
        return not path_matches(variable, self._exclude_from_weight_decay_argument)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> Any:
        """In this call, only the variables in a `decay_var_list` decay."""
        pairs = list(grads_and_vars)
        if not decay_var_list:
            return super().apply_gradients(pairs)
        with native.eagerly():
            self.build([variable for _, variable in pairs])
        try:
            self._limit_decay(decay_var_list)
            return super().apply_gradients(pairs)
        finally:
            self._limit_decay([])

    def _limit_decay(self, variables: Sequence[Variable]) -> None:
        places = (keras_private.position(self, variable) for variable in variables)
        self._decay_only = frozenset(-1 if place is None else place for place in places)
        if isinstance(self, RuleOptimizer):
            self.refresh_traits()

    def traits(self, variable: Variable) -> Traits:
        """Over one of talweg's rules, this and `decay_share` do the work."""
        return {**super().traits(variable), "decays": self._decays(variable)}

    def decay_share(self, weight_decay: Tensor, step: Step) -> Tensor:
        return weight_decay

    def decay_weights(self, variables: Sequence[Variable]) -> None:
        """Over one of Keras's optimizers, this does."""

        def decay(_: list[Any]) -> None:
            for variable in filter(self._decays, variables):
                dtype = working_dtype(variable)
                weight = native.tensor(native.read(variable), dtype)
                with native.constants_in(dtype):
                    share = current_value(self.weight_decay, native.tensor(self.iterations), dtype)
                    native.write(variable, weight - weight * share)

        native.across_replicas(decay, [])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "weight_decay": keras.saving.serialize_keras_object(self.weight_decay),
            "exclude_from_weight_decay": self._exclude_from_weight_decay_argument,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return super().from_config(deserialized(config, custom_objects), custom_objects)


@cache
def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """A subclass whose first argument is `weight_decay`. Call this again before loading one."""
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, keras.Optimizer)):
        raise TypeError(
            f"`base_optimizer` must be an optimizer class. Received: {base_optimizer!r}"
        )
    name = f"{base_optimizer.__name__}WithDecoupledWeightDecay"
    extended = type(name, (DecoupledWeightDecayExtension, base_optimizer), {"__module__": __name__})
    return register_as(f"{base_optimizer.__module__.partition('.')[0]}_{name}")(extended)


@register_as("AddonsSGDW")
class SGDW(DecoupledWeightDecayExtension, LegacySGD):
    """SGD with Addons' decoupled weight decay."""

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: LearningRate = 0.001,
        momentum: float = 0.0,
        nesterov: bool = False,
        name: str = "SGDW",
        **options: Any,
    ) -> None:
        options |= {"momentum": momentum, "nesterov": nesterov, "name": name}
        super().__init__(weight_decay, learning_rate=learning_rate, **options)


@register_as("AddonsAdamW")
class AdamW(DecoupledWeightDecayExtension, LegacyAdam):
    """Adam with Addons' decoupled weight decay: Keras's `weight_decay` is this over the rate."""

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "AdamW",
        **options: Any,
    ) -> None:
        options |= {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(weight_decay, learning_rate=learning_rate, name=name, **options)
