"""The Model Garden's types, with its defaults and its legacy rules."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import keras

from talweg import optimizers, schedules
from talweg._core import checks
from talweg.config.fields import Count, NonNegative, Real, Whole, model_of
from talweg.config.kinds import Family, Kind, unnamed
from talweg.optimizers import legacy

CLIP_FIELDS = ("clipnorm", "clipvalue", "global_clipnorm")

_REGISTER = "or add your own with `talweg.config.register_optimizer`"
_REFUSED = {
    "slide": f"the Model Garden never published its implementation. Use 'lamb', {_REGISTER}.",
    "adafactor": "the Model Garden never published its implementation. Use 'adafactor_keras', "
    f"{_REGISTER}.",
    "sgd_torch": f"it belongs to the Garden's YOLO project. Use 'sgd', {_REGISTER}.",
    "vit_adamw": f"it belongs to the Garden's VideoGLUE project. Use 'adamw', {_REGISTER}.",
}


def _plain_if_equal(plain: type, old: type, /, decay: float = 0.0, **fields: Any) -> Any:
    """The legacy class only where an option needs it."""
    clips = sum(fields[name] is not None for name in CLIP_FIELDS)
    return old(decay=decay, **fields) if decay or clips > 1 else plain(**fields)


def _newer(old: type, plain: type, /, jit_compile: bool, **fields: Any) -> Any:
    # The Garden's default of false was no choice of the file's author.
    return _plain_if_equal(plain, old, jit_compile=jit_compile or "auto", **fields)


def _adafactor(rate: Any, /, learning_rate: float, **fields: Any) -> Any:
    return keras.optimizers.Adafactor(rate, **fields)  # the schedule replaces the block's rate


def by_keyword(constructor: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rate, /, **fields: constructor(learning_rate=rate, **fields)


def add_optimizers(family: Family) -> None:
    def add(name: str, cls: type, label: str, build: Any = None, **changes: Any) -> None:
        block = model_of(cls, ["learning_rate"], name=(str | None, label), **changes)
        family.add(name, Kind(block, by_keyword(build or cls)))

    sgd, adam = optimizers.SGD, optimizers.Adam
    add("sgd", legacy.LegacySGD, "SGD", partial(_plain_if_equal, sgd, legacy.LegacySGD))
    add("adam", legacy.LegacyAdam, "Adam", partial(_plain_if_equal, adam, legacy.LegacyAdam))
    add("rmsprop", legacy.LegacyRMSprop, "RMSprop")
    add("adagrad", legacy.LegacyAdagrad, "Adagrad")
    add("adamw", optimizers.AdamWeightDecay, "AdamWeightDecay")
    add("lamb", optimizers.LAMB, "LAMB")
    add("lars", optimizers.LARS, "LARS")
    jit = {"jit_compile": (bool, False)}
    add("sgd_experimental", sgd, "SGD", partial(_newer, legacy.LegacySGD, sgd), **jit)
    add("adam_experimental", adam, "Adam", partial(_newer, legacy.LegacyAdam, adam), **jit)
    add(
        "adamw_experimental",
        optimizers.AdamW,
        "AdamWeightDecayExperimental",
        partial(_newer, legacy.LegacyAdam, optimizers.AdamW),
        weight_decay=(Real, 0.0),
        global_clipnorm=(Real | None, 1.0),
        **jit,
    )
    block = model_of(keras.optimizers.Adafactor, name=(str | None, "Adafactor"))
    family.add("adafactor_keras", Kind(block, _adafactor))
    for name, reason in _REFUSED.items():
        family.refuse(name, reason)


def _stepwise(boundaries: list[int], values: list[float]) -> Any:
    if len(values) != len(boundaries) + 1:
        checks.reject("values", values, f"a list of {len(boundaries) + 1}, to fit `boundaries`")
    if any(later < earlier for earlier, later in pairwise(boundaries)):
        checks.reject("boundaries", boundaries, "in rising order")
    if not boundaries:
        return schedules.Constant(values[0])
    return schedules.PiecewiseConstantDecay(boundaries, values)


def _exponential(staircase: bool | None, **fields: Any) -> Any:
    return schedules.ExponentialDecay(staircase=bool(staircase), **fields)


def _offset(constructor: Callable[..., Any], /, offset: int, **fields: Any) -> Any:
    schedule = constructor(**fields)
    if offset > 0 and fields.get("cycle"):  # before the offset, the Garden divides by zero
        return schedules.Join([fields["initial_learning_rate"], schedule], [offset])
    return schedules.Offset(schedule, offset) if offset else schedule


def add_schedules(family: Family) -> None:
    def add(name: str, cls: type, label: str, build: Any = None, *less: str, **more: Any) -> None:
        block = model_of(cls, less, name=(str | None, label), **more)
        family.add(name, Kind(block, unnamed(build or cls)))

    def shifted(name: str, cls: type, build: Any = None, *less: str, **more: Any) -> None:
        add(
            name,
            cls,
            cls.__name__,
            partial(_offset, build or cls),
            *less,
            offset=(Whole, 0),
            **more,
        )

    add("constant", schedules.Constant, "Constant", learning_rate=(NonNegative, 0.1))
    shifted("stepwise", schedules.PiecewiseConstantDecay, _stepwise)
    shifted("exponential", schedules.ExponentialDecay, _exponential, staircase=(bool | None, None))
    shifted("polynomial", schedules.PolynomialDecay)
    shifted("cosine", schedules.CosineDecay, None, "warmup_target", "warmup_steps")
    add("power", schedules.PowerDecay, "DirectPowerDecay")
    add("power_linear", schedules.PowerAndLinearDecay, "PowerAndLinearDecay")
    add("power_with_offset", schedules.PowerDecayWithOffset, "PowerDecayWithOffset")
    add("step_cosine_with_offset", schedules.StepCosineDecayWithOffset, "StepCosineDecayWithOffset")


def add_warmups(family: Family) -> None:
    for name, cls in (
        ("linear", schedules.LinearWarmup),
        ("polynomial", schedules.PolynomialWarmup),
    ):
        block = model_of(cls, ["schedule"], name=(str | None, name), warmup_steps=(Count, ...))
        family.add(name, Kind(block, unnamed(cls)))


def _ema(optimizer: Any, /, **fields: Any) -> Any:
    kept = {key: value for key, value in fields.items() if key not in (*CLIP_FIELDS, "name")}
    return optimizers.ExponentialMovingAverage(optimizer, **kept)


def ema_kind() -> Kind:
    idle: dict[str, Any] = dict.fromkeys(CLIP_FIELDS, (Real | None, None))
    label = (str | None, "ExponentialMovingAverage")
    block = model_of(optimizers.ExponentialMovingAverage, ["optimizer"], name=label, **idle)
    return Kind(block, _ema)
