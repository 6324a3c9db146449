"""Whatever Addons took for a number: tensors, and for some settings variables and functions."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import keras
import numpy as np

from talweg._core import checks
from talweg._core.notices import Notices
from talweg._core.outside_variables import followed
from talweg._core.serialization import register_as
from talweg.addons.keras2.configs import revived
from talweg.backend import Tensor, native
from talweg.engine.chain.rate import as_float

Class = TypeVar("Class", bound=type)

_RATES = ("learning_rate", "lr")
_COUNTS = ("total_steps", "sync_period", "start_step", "start_averaging", "average_period")
_VALID_FOR_ALL = 0.5  # stands in for a `Reading` while a constructor checks its arguments


def is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable) or (
        keras.ops.is_tensor(value) and hasattr(value, "assign")
    )


def plain(name: str, value: Any) -> Any:
    """A scalar tensor or array as a Python number. All else is left to the setting's own check."""
    if name == "epsilon" and value is None:
        return keras.config.epsilon()
    # Addons read `num_updates` once, too. Any other variable would have to be followed.
    if is_variable(value) and name != "num_updates":
        return value
    if is_variable(value) or keras.ops.is_tensor(value):
        try:
            with native.eagerly():
                value = keras.ops.convert_to_numpy(value)
        except (NotImplementedError, TypeError):
            checks.reject(name, value, "known outside the compiled step, or else a variable")
    if isinstance(value, np.ndarray | np.generic) and value.shape == ():
        value = value.item()
    is_count = name in _COUNTS and isinstance(value, float) and value.is_integer()
    return int(value) if is_count else value


@register_as("AddonsReading")
class Reading:
    """A setting that is read at each step from a variable, or from a function without arguments.

    A file can hold neither the link to a variable nor a closure. As in Addons, it gets the value,
    which is loaded into a variable of its own.
    """

    def __init__(self, source: Any) -> None:
        self._read: Callable[[], Any] = source if callable(source) else lambda: source
        self.has_variable = is_variable(source)

    def __call__(self) -> Any:
        return followed(self._read)

    def __float__(self) -> float:
        return as_float(self._read())

    @property
    def dtype(self) -> Any:
        return np.dtype(keras.config.floatx())

    def numpy(self) -> Any:
        return np.asarray(float(self), self.dtype)[()]

    def assign(self, value: Any) -> Any:
        if not self.has_variable:
            raise ValueError(
                f"A setting that a function gives has no `assign`. Received: {value!r}"
            )
        return self._read().assign(value)

    def get_config(self) -> dict[str, Any]:
        return {"source": float(self), "was_function": not self.has_variable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Reading":
        if config["was_function"]:
            Notices().warn(
                f"A setting that a function gave was saved as its value, {config['source']:g}, and "
                "now stays there. Set the function again, or use a schedule, which is saved whole."
            )
        return cls(keras.Variable(config["source"], trainable=False, name="setting"))


def as_source(name: str, value: Any) -> Any:
    """For a setting that may change with each step. What Keras can save by name stays as it is."""
    value = revived(value)
    if isinstance(value, dict) and "class_name" in value:  # the config of any other schedule
        return keras.saving.deserialize_keras_object(value)
    is_nameless = inspect.isfunction(value) and "<" in value.__qualname__
    return Reading(value) if is_variable(value) or is_nameless else plain(name, value)


class Number(float):
    """A setting's value, with the methods of the variable in which Addons kept it."""

    _owner: Any
    _name: str

    @property
    def dtype(self) -> Any:
        return np.dtype(keras.config.floatx())

    def numpy(self) -> Any:
        return np.asarray(self._current(), self.dtype)[()]

    def read_value(self) -> Tensor:
        return native.tensor(self._current(), self.dtype.name)

    def _current(self) -> float:
        return float(getattr(self._owner, self._name))

    def assign(self, value: Any) -> None:
        if native.is_tracing():
            raise ValueError(
                f"`{self._name}` is a number, which a compiled step cannot assign to. Give the "
                f"optimizer a variable for it. Received: {value!r}"
            )
        setattr(self._owner, self._name, as_float(value) if is_variable(value) else value)

    def assign_add(self, value: Any) -> None:
        self.assign(self._current() + as_float(value))

    def assign_sub(self, value: Any) -> None:
        self.assign(self._current() - as_float(value))

    def __reduce__(self) -> Any:
        return float, (float(self),)


class Hyper:
    """An attribute that reads as a `Number`, but on a twin that runs the rule.

    Args:
        may_vary: Whether it takes a variable, a function or a schedule.
    """

    def __init__(self, may_vary: bool = False) -> None:
        self.may_vary = may_vary

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in vars(instance):
            raise AttributeError(self._name)
        value = vars(instance)[self._name]
        if type(value) not in (int, float) or "_is_twin" in vars(instance):
            return value
        number = Number(value)
        number._owner, number._name = instance, self._name
        return number

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


def may_vary(cls: type, name: str) -> bool:
    return isinstance(hyper := getattr(cls, name, None), Hyper) and hyper.may_vary


def converted(cls: type, name: str, value: Any) -> Any:
    if isinstance(value, Number):
        return float(value)
    varies = name in _RATES or may_vary(cls, name)
    return as_source(name, value) if varies else plain(name, value)


def takes_tensors(cls: Class) -> Class:
    """Have the class's constructor convert its arguments. Its signature stays."""
    constructor = cls.__init__  # type: ignore[misc]
    positional = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        varying = {}

        def for_constructor(name: str, value: Any) -> Any:
            value = converted(type(self), name, value)
            if may_vary(type(self), name) and callable(value):
                varying[name] = value
                return _VALID_FOR_ALL
            return value

        listed = [*map(for_constructor, positional, arguments), *arguments[len(positional) :]]
        constructor(self, *listed, **{k: for_constructor(k, v) for k, v in keywords.items()})
        for name, value in varying.items():
            setattr(self, name, value)

    cls.__init__ = __init__  # type: ignore[misc]
    return cls
