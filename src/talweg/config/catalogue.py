"""Every type that a config can name: the Garden's, talweg's, Keras's and the user's."""

import inspect
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import keras

from talweg import optimizers, schedules, transforms
from talweg._core import checks, keras_versions
from talweg.config import garden, partitions
from talweg.config.fields import model_of
from talweg.config.kinds import Family, Kind, unnamed
from talweg.engine import RuleOptimizer
from talweg.engine.facade.epochs import EpochCounting
from talweg.wrappers.nesting import find

Constructor = TypeVar("Constructor", bound=Callable[..., Any])

CHOICES = {"optimizer": "optimizer", "learning_rate": "schedule", "warmup": "warmup"}
"""The keys of the optimizer block that choose a type, and the family that each chooses from."""

WRAPPERS = {
    "epoch_clock": optimizers.EpochClock,
    "lookahead": optimizers.Lookahead,
    "swa": optimizers.SWA,
    "moving_average": optimizers.MovingAverage,
    "latest_average": optimizers.LatestAverage,
    "ema": optimizers.ExponentialMovingAverage,
    "skip_non_finite": optimizers.SkipNonFinite,
    "monitored": optimizers.Monitored,
    "loss_scale": optimizers.LossScaleOptimizer,
}
"""The keys that add a wrapper, innermost first."""

_RELEASED_AS_KERAS_CLASSES = (
    "Adadelta",
    "Adafactor",
    "Adamax",
    "Ftrl",
    "Lion",
    "ScheduleFreeAdamW",
)
"""Stored configs mean Keras's class by these names, also once talweg has one of the same name."""

TRANSFORMERS = "gradient_transformers"
BLOCK_KEYS = (*CHOICES, TRANSFORMERS, *WRAPPERS)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()


def _add_classes(family: Family, prefix: str, classes: list[type], kind: Any) -> None:
    """Each under its own name, or with the prefix where that is taken; both spellings work."""
    for cls in classes:
        name = _snake_case(cls.__name__)
        if family.canonical(name):
            family.add(f"{prefix}_{name}", kind(cls))
        else:
            family.add(name, kind(cls), f"{prefix}_{name}")


def _subclasses(module: Any, base: type) -> list[type]:
    names = getattr(module, "__all__", None) or dir(module)
    members = [getattr(module, name) for name in sorted(names)]
    return [m for m in members if inspect.isclass(m) and issubclass(m, base) and m is not base]


def _optimizer_kind(constructor: Callable[..., Any]) -> Kind:
    more = {"for_model": (bool, False)} if constructor is optimizers.Muon else {}
    block = model_of(constructor, ["learning_rate"], **more)

    def build(rate: Any, /, name: str | None, **fields: Any) -> Any:
        model = fields.pop("for_model") if more else None  # the builder has put it there
        make = partial(optimizers.Muon.for_model, model) if model else constructor
        return make(learning_rate=rate, **fields, **({"name": name} if name else {}))

    return Kind(block, build)


def _plain_kind(constructor: Callable[..., Any]) -> Kind:
    return Kind(model_of(constructor), unnamed(constructor))


@cache
def families() -> dict[str, Family]:
    optimizer, schedule = Family("optimizer"), Family("schedule")
    warmup, transformer = Family("warm-up"), Family("gradient transformer")
    garden.add_optimizers(optimizer)
    garden.add_schedules(schedule)
    garden.add_warmups(warmup)
    stock = _subclasses(keras.optimizers, keras.optimizers.Optimizer)
    with_rate = [
        cls
        for cls in stock
        if "learning_rate" in inspect.signature(vars(cls)["__init__"]).parameters
    ]
    first = [cls for cls in with_rate if cls.__name__ in _RELEASED_AS_KERAS_CLASSES]
    _add_classes(optimizer, "keras", first, _optimizer_kind)
    _add_classes(optimizer, "talweg", _subclasses(optimizers, RuleOptimizer), _optimizer_kind)
    _add_classes(optimizer, "keras", [c for c in with_rate if c not in first], _optimizer_kind)
    optimizer.add("partition", partitions.PARTITION, "talweg_partition")
    missing = keras_versions.missing_optimizers()
    if "MultiOptimizer" not in missing:
        optimizer.add("multi_optimizer", partitions.MULTI_OPTIMIZER, "keras_multi_optimizer")
    for name, version in missing.items():
        reason = f"it needs Keras {version} or later, and this is Keras {keras.version()}."
        for prefix in ("", "keras_"):
            optimizer.refuse(prefix + _snake_case(name), reason)
    ours = _subclasses(schedules, keras.optimizers.schedules.LearningRateSchedule)
    _add_classes(schedule, "talweg", [c for c in ours if c is not schedules.Constant], _plain_kind)
    _add_classes(transformer, "talweg", _subclasses(transforms, object), _plain_kind)
    return {
        "optimizer": optimizer,
        "schedule": schedule,
        "warmup": warmup,
        "transformer": transformer,
    }


@cache
def wrapper_kind(key: str) -> Kind:
    if key == "ema":
        return garden.ema_kind()
    block = model_of(WRAPPERS[key], ["optimizer", "inner_optimizer"])
    return Kind(block, _loss_scaler if key == "loss_scale" else WRAPPERS[key])


def _loss_scaler(optimizer: Any, /, **fields: Any) -> Any:
    if find(optimizer, EpochCounting) is None:
        return optimizers.LossScaleOptimizer(optimizer, **fields)
    return optimizers.EpochLossScaleOptimizer(optimizer, **fields)


def register_optimizer(name: str, constructor: Any = None) -> Any:
    """Let configs name an optimizer of your own.

    Args:
        name: What a config writes after `type:`. No other optimizer may have it.
        constructor: A class or function that takes `learning_rate` and returns the optimizer. Its
            other named arguments, with their annotations and defaults, are the fields that a
            config can set. Leave it out to use `register_optimizer` as a decorator.

    Returns:
        The constructor, or the decorator.

    Example:
        >>> @talweg.config.register_optimizer("rolling_stone")
        ... def rolling_stone(learning_rate, mass: float = 0.9):
        ...     return talweg.optimizers.SGD(learning_rate, momentum=mass)
        >>> text = "{optimizer: {type: rolling_stone}, learning_rate: {type: constant}}"
        >>> talweg.config.load(text).build_optimizer().momentum
        0.9
    """
    return _register("optimizer", _optimizer_kind, name, constructor)


def register_schedule(name: str, constructor: Any = None) -> Any:
    """Let configs name a learning-rate schedule of your own.

    Args:
        name: What a config writes after `type:`. No other schedule may have it.
        constructor: A class or function that returns a `LearningRateSchedule`. Its named
            arguments, with their annotations and defaults, are the fields that a config can set.
            Leave it out to use `register_schedule` as a decorator.

    Returns:
        The constructor, or the decorator.

    Example:
        >>> @talweg.config.register_schedule("halving_rate")
        ... def halving_rate(every: int = 10):
        ...     return keras.optimizers.schedules.ExponentialDecay(1.0, every, 0.5)
        >>> text = "{optimizer: {type: sgd}, learning_rate: {type: halving_rate}}"
        >>> float(talweg.config.load(text).build_learning_rate()(10))
        0.5
    """
    return _register("schedule", _plain_kind, name, constructor)


def _register(family_name: str, kind: Any, name: str, constructor: Any) -> Any:
    family = families()[family_name]

    def add(constructor: Constructor) -> Constructor:
        if not isinstance(name, str) or not name.isidentifier() or name in ("type", "name"):
            checks.reject("name", name, "an identifier")
        if family.canonical(name) in family.kinds:
            checks.reject("name", name, f"one that no {family.label} has yet")
        if not callable(constructor):
            checks.reject("constructor", constructor, "a class or a function")
        family.refused.pop(name, None)
        family.add(name, kind(constructor))
        return constructor

    return add if constructor is None else add(constructor)
