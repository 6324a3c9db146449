"""The methods of the legacy optimizer that need nothing but a Keras 3 optimizer beneath."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private, patches
from talweg._core.subclasses import has_users_code
from talweg.addons.keras2.configs import revived
from talweg.addons.keras2.growing import Growth
from talweg.addons.keras2.numbers import converted
from talweg.backend import Tensor, Variable, native
from talweg.backend.tapes import taped_gradients
from talweg.engine.chain.rate import as_float
from talweg.engine.facade.settings import setting_names
from talweg.engine.state.slots import owners_of

OptimizerMixin: Any = keras.optimizers.Optimizer if TYPE_CHECKING else object

_LEGACY_MOMENTS = {"momentum": "m", "velocity": "v", "velocity_hat": "vhat"}

# Addons read these at each step too.
_PRIVATE_SETTINGS = ("_activation", "_dynamic_decay", "_num_updates", "_start_step")
_DROPPED_HOOKS = {
    "gradient_transformers": "Wrap the optimizer in `talweg.optimizers.Transformed` instead.",
    "gradient_aggregator": "The gradients of the replicas are always summed.",
}


class Variables(list[Variable]):
    """A list, as in Keras 3, that can also be called, as the method of Keras 2 was."""

    def __call__(self) -> list[Variable]:
        return list(self)


def with_read_value(value: Any) -> Any:
    return patches.with_read_value(value, _snapshot)


def _snapshot(variable: Variable) -> Tensor:
    return native.copy(native.read(variable))


def slots_in(optimizer: Any) -> dict[int, dict[str, Variable]]:
    """Any optimizer's state under its legacy names, by the place of the weight it belongs to."""
    if isinstance(optimizer, LegacyMethods):
        return optimizer._slots_by_place()
    return _slots_by_their_names(optimizer)


def _slots_by_their_names(optimizer: Any) -> dict[int, dict[str, Variable]]:
    state, slots = optimizer.variables, dict[int, dict[str, Variable]]()
    owners = owners_of(state, keras_private.built_variables(optimizer))
    for variable, (place, role) in zip(state, owners, strict=True):
        if place is not None:
            slots.setdefault(place, {})[role] = variable
    return {place: with_legacy_moments(own) for place, own in slots.items()}


def with_legacy_moments(slots: dict[str, Variable]) -> dict[str, Variable]:
    """Only beside a second moment was the first named "m"."""
    names = _LEGACY_MOMENTS if "velocity" in slots else {}
    return {names.get(name, name): slot for name, slot in slots.items()}


class LegacyMethods(OptimizerMixin):
    """Listed before an optimizer's class."""

    _growth_class: ClassVar[type[Growth[Any]] | None] = None

    @cached_property
    def _growth(self) -> Growth[Any] | None:
        return self._growth_class(self) if self._growth_class else None

    def build(self, variables: Iterable[Variable]) -> None:
        if self.built and self._growth:
            self._growth.take_up(list(variables))
        else:
            super().build(variables)

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        known = len(keras_private.built_variables(self))
        if self._growth and self.built and len(trainable_variables) > known:
            raise ValueError(
                "A stateless step, such as that of `fit` on JAX, cannot take up new variables. "
                "First call `optimizer.build(model.trainable_variables)`. "
                f"Received: {len(trainable_variables)} variables, of which {known} have state"
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def __setattr__(self, name: str, value: Any) -> None:
        if not has_users_code(type(self)):  # a subclass may have attributes of these names
            if name in _DROPPED_HOOKS and value:
                raise AttributeError(f"{_DROPPED_HOOKS[name]} Received: {name}={value!r}")
            if name in _PRIVATE_SETTINGS and name[1:] in vars(self):
                name = name[1:]
        is_setting = name in vars(self) and name in setting_names(type(self))
        super().__setattr__(name, converted(type(self), name, value) if is_setting else value)

    def __dir__(self) -> Iterable[str]:
        # By this name, `tf.train.Checkpoint` would take it for Keras 2's and store slots twice.
        return [name for name in super().__dir__() if name != "get_slot_names"]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = {name: revived(value) for name, value in config.items()}
        return super().from_config(config, custom_objects)

    @property
    def iterations(self) -> Tensor:
        return with_read_value(super().iterations)

    @property
    def learning_rate(self) -> Tensor:
        return with_read_value(super().learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        super(LegacyMethods, type(self)).learning_rate.fset(self, value)

    @property
    def lr(self) -> Tensor:
        return self.learning_rate

    @lr.setter
    def lr(self, value: Any) -> None:
        self.learning_rate = value

    @property
    def variables(self) -> list[Variable]:
        variables = super().variables
        return Variables(self._growth.in_order(variables) if self._growth else variables)

    @property
    def weights(self) -> list[Variable]:
        return list(self.variables)

    def get_weights(self) -> list[Any]:
        """Copies of the optimizer's state as NumPy arrays, which `set_weights` takes."""
        return [variable.numpy().copy() for variable in self.variables]

    def _slots_by_place(self) -> dict[int, dict[str, Variable]]:
        return _slots_by_their_names(self)

    def get_slot_names(self) -> list[str]:
        """The names that `get_slot` takes. There are none before the optimizer is built."""
        return list(dict.fromkeys(name for own in self._slots_by_place().values() for name in own))

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """The piece of a variable's state that has this name in Addons, such as "m" or "v"."""
        place = keras_private.position(self, variable)
        if place is None:
            checks.reject("variable", variable, "one that the optimizer has seen")
        slots = self._slots_by_place().get(place, {})
        name = name if name in slots else self._legacy_slot_name(name)
        return with_read_value(slots[checks.choice("name", name, list(slots))])

    def _legacy_slot_name(self, name: str) -> str:
        return _LEGACY_MOMENTS.get(name, name)

    @native.as_update
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        name: str | None = None,
        *,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Take one step. `name` only labelled the operation in a graph."""
        if not experimental_aggregate_gradients and native.summed_replicas() > 1:
            expected = "left out, with the gradients as each replica has them: they are summed here"
            checks.reject("experimental_aggregate_gradients", False, expected)
        pairs = list(grads_and_vars)
        return super().apply_gradients(pairs) if pairs else self.iterations

    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Tensor | None = None,
        name: str | None = None,
        tape: Any = None,
    ) -> Any:
        """On TensorFlow, take one step down `loss`: a function, or a tensor that `tape` saw."""
        return self.apply_gradients(self._compute_gradients(loss, var_list, grad_loss, tape), name)

    def get_gradients(self, loss: Tensor, params: Sequence[Variable]) -> NoReturn:
        """Not available: it belongs to the graphs and sessions of TensorFlow 1."""
        raise NotImplementedError(
            "`get_gradients` and `get_updates` build a TensorFlow 1 graph, which Keras 3 does not "
            "run. Call `minimize`, or compute gradients and call `apply_gradients`."
        )

    get_updates = get_gradients

    # These had underscores, but training code calls them for want of public ones.

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Tensor | None = None, tape: Any = None
    ) -> list[tuple[Any, Variable]]:
        return taped_gradients(loss, var_list, self.scale_loss, grad_loss, tape)

    def _create_all_weights(self, var_list: Iterable[Variable]) -> None:
        self.build(list(var_list))

    def _decayed_lr(self, var_dtype: Any) -> Tensor:
        dtype = keras.backend.standardize_dtype(var_dtype)
        rate, decay = native.tensor(self.learning_rate, dtype), getattr(self, "decay", 0.0)
        return rate / (1 + as_float(decay) * native.tensor(self.iterations, dtype))

    def _get_hyper(self, name: str, dtype: Any = None) -> Any:
        value = getattr(self, name)
        if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
            return value
        value = value() if callable(value) else value
        return native.tensor(value, keras.backend.standardize_dtype(dtype)) if dtype else value

    def _set_hyper(self, name: str, value: Any) -> None:
        if not hasattr(self, name):
            checks.reject("name", name, f"a setting of {type(self).__name__}")
        setattr(self, name, value)
