"""An optimizer's settings: the constructor's arguments, which it keeps as attributes."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from talweg._core.notices import Notices
from talweg._core.subclasses import per_class
from talweg.engine.chain.stage import Stage
from talweg.engine.update.stage import RuleStage

RATE_IS_LOADED = "The loaded optimizer state sets the learning rate"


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
    names = {*names, *options} - {"name", "learning_rate", "optimizer", "inner_optimizer"}
    return frozenset({*names, *(f"_{name}_argument" for name in names)})


def argument_name(attribute: str) -> str:
    """An argument that shares its name with a method is kept as `_name_argument`."""
    return attribute.removeprefix("_").removesuffix("_argument")


@contextmanager
def warning_of_loaded_rates(stage: Stage) -> Iterator[None]:
    """The user may have compiled with another rate on purpose."""
    rates = [(rate, rate.level) for rate in stage.rates() if rate.is_constant]
    rules = [each for each in stage.walk() if isinstance(each, RuleStage)]
    groups = [(g, g.rate_scale, g.decay_scale) for rule in rules for g in rule.groups.members]
    yield
    for rate, old in rates:
        if not np.isclose(rate.level, old, rtol=1e-6, atol=0):
            Notices().warn(
                f"{RATE_IS_LOADED} of {rate.name!r} to {rate.level:g}, in place of "
                f"{old:g}. To train at {old:g}, set `optimizer.learning_rate` after loading, "
                "or load the weights before `compile`."
            )
    if changed := [repr(g) for g, *old in groups if old != [g.rate_scale, g.decay_scale]]:
        Notices().warn(
            f"{RATE_IS_LOADED} and decay of groups: {', '.join(changed)}. To keep the scales "
            "that they had, set those after loading, or load the weights before `compile`."
        )


def is_property(cls: type, name: str) -> bool:
    return hasattr(getattr(cls, name, None), "__set__")
