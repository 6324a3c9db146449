"""Addons' decoupled weight decay: `w -= weight_decay * w`, not scaled by the rate."""

from collections.abc import Iterable, Sequence
from functools import cache
from inspect import signature
from pkgutil import resolve_name
from typing import Any

import keras

from talweg import optimizers
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.paths import path_matches
from talweg._core.serialization import deserialized, register_as
from talweg._core.variables import working_dtype
from talweg.addons.keras2.configs import revived
from talweg.addons.keras2.methods import LegacyMethods
from talweg.addons.keras2.numbers import Hyper, converted, takes_tensors
from talweg.addons.keras2.rules import AddonsRule
from talweg.addons.optimizers.lazy_adam import LazyAdam
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer, Step
from talweg.engine.chain.rate import current_value
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.settings import argument_name, setting_names
from talweg.engine.options import LearningRate, checked_learning_rate
from talweg.engine.state.waiting import WaitingState
from talweg.engine.step import Traits
from talweg.engine.update.plans import is_same
from talweg.optimizers.decay_patterns import PatternsOrMethod
from talweg.optimizers.legacy import LegacyAdam, LegacySGD


@keras_private.decaying_by_itself
@takes_tensors
class DecoupledWeightDecayExtension(LegacyMethods):
    """Listed before any optimizer's class, decays the weights before each of its updates.

    This is the decoupled weight decay of Loshchilov and Hutter (2019).

    Args:
        weight_decay: The share of each weight that an update takes off, whatever the rate. It may
            be a schedule, a variable, or a function without arguments.
        exclude_from_weight_decay: Regular expressions for the paths of variables that do not decay.
        **rest: The arguments of the optimizer's class, by name.

    Example:
        >>> extension = talweg.addons.optimizers.DecoupledWeightDecayExtension
        >>> class SGDW(extension, keras.optimizers.SGD):
        ...     pass
        >>> weight, optimizer = keras.Variable([1.0]), SGDW(0.25, learning_rate=0.5)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> weight.numpy().tolist()
        [0.25]
    """

    weight_decay: Any = Hyper(may_vary=True)
    exclude_from_weight_decay: Any = PatternsOrMethod()
    _exclude_from_weight_decay_argument: list[str] | None
    _waiting_state: WaitingState | None = None

    def __init__(
        self, weight_decay: Any, exclude_from_weight_decay: Sequence[str] | None = None, **rest: Any
    ) -> None:
        if "lr" in rest:
            rest["learning_rate"] = rest.pop("lr")
        super().__init__(**rest)
        self.weight_decay = checked_learning_rate(weight_decay, "weight_decay")
        self._decay_only: frozenset[int] = frozenset()
        self.exclude_from_weight_decay = exclude_from_weight_decay
        self._decay_setting = compiled_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        is_change = name in vars(self) and "_decay_setting" in vars(self)
        # One of talweg's rules sees to changes itself.
        if (
            not is_change
            or name not in setting_names(type(self))
            or isinstance(self, RuleOptimizer)
        ):
            super().__setattr__(name, value)
            return
        if name == "weight_decay":
            value = checked_learning_rate(converted(type(self), name, value), name)
        old = vars(self)[name]
        super().__setattr__(name, value)
        if not (is_same(old, value) or native.is_tracing()):
            self._decay_setting.change(argument_name(name), value)

    def _decays(self, variable: Variable) -> bool:
        if self._decay_only:
            return keras_private.position(self, variable) in self._decay_only
        return not path_matches(variable, self._exclude_from_weight_decay_argument)

    @native.as_update
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
        *,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """In this call, only the variables in a `decay_var_list` decay."""
        pairs = list(grads_and_vars)
        keywords: Any = {"experimental_aggregate_gradients": experimental_aggregate_gradients}
        if not (decay_var_list and pairs):
            return super().apply_gradients(pairs, **keywords)
        with native.eagerly():
            self.build([variable for _, variable in pairs])
        try:
            self._limit_decay(decay_var_list)
            return super().apply_gradients(pairs, **keywords)
        finally:
            self._limit_decay([])

    def minimize(  # type: ignore[override]
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Tensor | None = None,
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
        tape: Any = None,
    ) -> Any:
        """On TensorFlow, take one step down `loss`; `decay_var_list` is as in `apply_gradients`."""
        pairs = self._compute_gradients(loss, var_list, grad_loss, tape)
        return self.apply_gradients(pairs, name, decay_var_list)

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
                if not keras_private.takes_decay(self, variable):
                    continue
                dtype = working_dtype(variable)
                weight = native.tensor(native.read(variable), dtype)
                with native.constants_in(dtype):
                    share = self._current_decay(dtype)
                    native.write(variable, weight - weight * share)

        self._decay_setting.note_use()
        native.across_replicas(decay, [])

    def _current_decay(self, dtype: str) -> Tensor:
        if callable(self.weight_decay):
            return current_value(self.weight_decay, native.tensor(self.iterations), dtype)
        return self._decay_setting.number("weight_decay", float(self.weight_decay), dtype)

    def build(self, variables: Iterable[Variable]) -> None:
        super().build(variables)
        if (waiting := self._waiting_state) is not None:
            self._waiting_state = None
            with native.eagerly():
                super().load_own_variables(waiting.as_now())

    def save_own_variables(self, store: Any) -> None:
        if self._waiting_state is None:
            super().save_own_variables(store)
            return
        for key, value in self._waiting_state.as_now().items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        """Keras would drop the state of a copy, which is not built; here it waits for the build."""
        early = self.variables
        if self.built or isinstance(self, RowAwareOptimizer) or len(store.keys()) <= len(early):
            super().load_own_variables(store)
        else:
            self._waiting_state = WaitingState(store, early)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "weight_decay": keras.saving.serialize_keras_object(vars(self)["weight_decay"]),
            "exclude_from_weight_decay": self._exclude_from_weight_decay_argument,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if "decay" in config and cls is _extended(optimizers.LazyAdam):
            cls = _extended(LazyAdam)  # in files of release 0.1, the two share a name
        config = {name: revived(value) for name, value in config.items()}
        return super().from_config(deserialized(config, custom_objects), custom_objects)


@cache
def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """A subclass of an optimizer's class whose first argument is Addons' `weight_decay`.

    If the base class is your own, call this again before you load a model that was saved with it.

    Args:
        base_optimizer: Any optimizer class of Keras or talweg, or one of your own.

    Example:
        >>> extend = talweg.addons.optimizers.extend_with_decoupled_weight_decay
        >>> SGDW = extend(keras.optimizers.SGD)
        >>> weight, optimizer = keras.Variable([1.0]), SGDW(0.25, learning_rate=0.5)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> weight.numpy().tolist()
        [0.25]
    """
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, keras.Optimizer)):
        raise TypeError(
            f"`base_optimizer` must be an optimizer class. Received: {base_optimizer!r}"
        )
    return _extended(base_optimizer)


@cache
def _extended(base: type) -> type:
    name = f"{base.__name__}WithDecoupledWeightDecay"
    # Pickle looks a class up by this name, and `__getattr__` below makes it from that alone.
    path = f"{base.__module__}:{base.__qualname__}".replace(".", "/")
    members = {"__module__": __name__, "__qualname__": f"{name}[{path}]"}
    package = base.__module__.partition(".")[0]
    members["_name_in_checkpoints"] = f"talweg>{package}_{name}"
    extended = type(name, (DecoupledWeightDecayExtension, base), members)
    if base.__module__.startswith("talweg.addons."):  # talweg has a class of the same name
        package = "talweg_addons"
    return register_as(f"{package}_{name}")(extended)


def __getattr__(name: str) -> type:
    _, marker, path = name.partition("WithDecoupledWeightDecay[")
    if not marker:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _extended(resolve_name(path.removesuffix("]").replace("/", ".")))


def register_extensions(classes: Iterable[Any]) -> None:
    """Make the extensions of these optimizers, of Keras's and of talweg's known to Keras."""
    for cls in (*vars(keras.optimizers).values(), *vars(optimizers).values(), *classes):
        is_optimizer = isinstance(cls, type) and issubclass(cls, keras.Optimizer)
        is_extended = is_optimizer and issubclass(cls, DecoupledWeightDecayExtension)
        if is_optimizer and not is_extended and "learning_rate" in signature(cls).parameters:
            _extended(cls)


@register_as("AddonsSGDW")
@takes_tensors
class SGDW(DecoupledWeightDecayExtension, AddonsRule, LegacySGD):
    """SGD with decoupled weight decay (Loshchilov and Hutter, 2019), not scaled by the rate.

    Args:
        weight_decay: The share of each weight that an update takes off, whatever the rate. It may
            be a schedule, a variable, or a function without arguments.
        learning_rate: A number, a schedule, a variable, or a function without arguments.
        momentum: In [0, 1]. It may be a variable or a function without arguments.
        nesterov: Whether to look one momentum step ahead.
        name: The optimizer's name.
        **options: `exclude_from_weight_decay`, the legacy `lr` and `decay`, and those of
            `talweg.engine.Options`.

    Example:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = talweg.addons.optimizers.SGDW(0.25, learning_rate=0.5)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> round(float(weight.numpy()[0]), 3)
        0.25
    """

    momentum = Hyper(may_vary=True)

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
@takes_tensors
class AdamW(DecoupledWeightDecayExtension, AddonsRule, LegacyAdam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), not scaled by the rate.

    The `weight_decay` of Keras's `AdamW` is this one divided by the rate.

    Args:
        weight_decay: The share of each weight that an update takes off, whatever the rate. It may
            be a schedule, a variable, or a function without arguments.
        learning_rate: A number, a schedule, a variable, or a function without arguments.
        beta_1: The decay of the gradient's moving average, in [0, 1). Like `beta_2`, it may be a
            variable or a function without arguments.
        beta_2: The decay of the squared gradient's moving average, in [0, 1).
        epsilon: A small number that keeps the divisor above 0.
        amsgrad: Whether to divide by the largest second moment so far.
        name: The optimizer's name.
        **options: `exclude_from_weight_decay`, the legacy `lr` and `decay`, and those of
            `talweg.engine.Options`.

    Example:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = talweg.addons.optimizers.AdamW(0.25, learning_rate=0.5)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> round(float(weight.numpy()[0]), 3)
        0.25
    """

    beta_1 = Hyper(may_vary=True)
    beta_2 = Hyper(may_vary=True)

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
