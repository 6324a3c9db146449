"""The keyword arguments that every rule optimizer takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypedDict

import keras

from talweg._core import checks
from talweg.engine import tables

LearningRate: TypeAlias = float | Callable[..., Any]
"""A number, a `LearningRateSchedule`, or a function without arguments."""


class OptionsWithoutDecay(TypedDict, total=False):
    """`Options`, for an algorithm that spells out `weight_decay` itself."""

    lazy: bool | str
    catch_up: bool
    groups: Sequence[Any] | None
    cautious: bool
    jit_compile: bool | str
    state_dtype: str | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


class Options(OptionsWithoutDecay, total=False):
    """The keywords that every rule takes: those of Keras's optimizers, and talweg's own.

    It is a `TypedDict`. Annotate the constructor of your own rule with
    `**options: Unpack[Options]`, and a type checker will check its callers.

    Args:
        **options: Any of the shared options.

    Example:
        >>> options = talweg.engine.Options(lazy=True, clipnorm=1.0)
        >>> talweg.optimizers.Adam(**options).lazy
        True
    """

    weight_decay: float | None


ELEMENT_WISE_OPTIONS = ("lazy", "catch_up", "cautious", "state_dtype")


def _checked_accumulation(name: str, steps: Any) -> int | None:
    """Keras refuses 1, which a sweep over the number of steps is bound to try."""
    count = checks.integer(name, steps, minimum=1)
    return count if count > 1 else None


def checked_jit_compile(value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        checks.reject("jit_compile", value, '"auto", True or False')
    return value if isinstance(value, bool) else "auto"


_OPTIONAL: dict[str, Callable[[str, Any], Any]] = {
    "state_dtype": partial(checks.choice, choices=["bfloat16"]),
    "weight_decay": checks.non_negative,
    "clipnorm": checks.positive,
    "clipvalue": checks.positive,
    "global_clipnorm": checks.positive,
    "ema_overwrite_frequency": partial(checks.integer, minimum=1),
    "loss_scale_factor": checks.positive,
    "gradient_accumulation_steps": _checked_accumulation,
}
_REQUIRED: dict[str, Callable[[str, Any], Any]] = {
    "lazy": lambda _, value: tables.checked_lazy(value),
    "catch_up": checks.flag,
    "cautious": checks.flag,
    "jit_compile": lambda _, value: checked_jit_compile(value),
    "use_ema": checks.flag,
    "ema_momentum": checks.fraction,
}


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the values; Keras itself rejects the names that it does not know."""
    checked = dict(options)
    for name, value in options.items():
        if name in _REQUIRED:
            checked[name] = _REQUIRED[name](name, value)
        elif name in _OPTIONAL and value is not None:
            checked[name] = _OPTIONAL[name](name, value)
    return checked


def checked_learning_rate(value: Any, name: str = "learning_rate") -> Any:
    """A schedule may come serialized."""
    if isinstance(value, dict) and "class_name" in value:
        return keras.saving.deserialize_keras_object(value)
    return value if callable(value) else checks.non_negative(name, value)
