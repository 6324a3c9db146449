"""An optimizer's settings: the constructor's arguments, which it keeps as attributes."""

import inspect
from typing import Any

import keras
import numpy as np

from talweg.engine.facade.released_hooks import overrides, per_class

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 4  # of a setting's containers and attributes


@per_class
def setting_names(cls: type) -> frozenset[str]:
    """The arguments of every constructor up the class's hierarchy, but its name and rate."""
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)]
    names = {
        name
        for constructor in filter(inspect.isfunction, constructors)
        for name in list(inspect.signature(constructor).parameters)[1:]
    }
    options: dict[str, Any] = getattr(cls, "option_defaults", dict)()
    return frozenset({*names, *options} - {"name", "learning_rate", "optimizer", "inner_optimizer"})


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in _PLAIN and type(new) in _PLAIN and old == new)


def fingerprint(optimizer: Any) -> list[Any]:
    """Changes with anything that a compiled kernel may have built in."""
    names = setting_names(type(optimizer))
    # The engine passes the decay as a number, unless a rule from elsewhere applies it itself.
    passed = None if overrides(type(optimizer), "decay_share") else "weight_decay"
    return [
        value if type(value) in _PLAIN else frozen(value)
        for name, value in vars(optimizer).items()
        if (name[0] != "_" or name[1:] in names) and name != passed
    ]


def frozen(value: Any, depth: int = _DEEPEST) -> Any:
    """Hashable, and equal for as long as the value stays the same."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype.str, value.tobytes()
    if not depth or isinstance(value, keras.Variable | keras.Optimizer | keras.Layer):
        return id(value)
    if isinstance(value, list | tuple | set):
        return tuple(frozen(item, depth - 1) for item in value)
    if isinstance(value, dict):
        return tuple((key, frozen(item, depth - 1)) for key, item in value.items())
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
    return id(value), frozen(public, depth - 1)
