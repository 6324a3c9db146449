"""Listing what a script has set, by names such as `optimizer.learning_rate`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.variables import fetched
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.partitioned import PartitionedOptimizer
from talweg.engine.facade.settings import argument_name, setting_names
from talweg.resuming.run import Run
from talweg.schedules.restarted import as_given
from talweg.wrappers.nesting import unwrapped

Values = dict[str, Any]
_DEEPEST = 4  # of schedules within schedules
_ABOUT_SPEED_OR_OUTPUT = {"jit_compile", "verbose"}
_OF_FIT = (
    *("epochs", "batch_size", "steps_per_epoch", "shuffle", "seed", "class_weight"),
    *("validation_split", "validation_steps", "validation_freq", "validate_every"),
)


@dataclass(frozen=True)
class Setting:
    """One of an optimizer's.

    Attributes:
        change: Gives it another value, if that is possible.
        is_state: Whether loading the optimizer's state sets it.
    """

    value: Any
    change: Callable[[Any], Any] | None = None
    is_state: bool = False


def of_optimizers(model: Any) -> dict[str, Setting]:
    held = optimizers_of(model).items()
    return dict(pair for place, optimizer in held for pair in _of_optimizer(place, optimizer))


def _of_optimizer(place: str, optimizer: Any) -> Iterator[tuple[str, Setting]]:
    *wrappers, inner = unwrapped(optimizer)
    for wrapper in wrappers:
        yield from _of_arguments(f"{place}.{type(wrapper).__name__}", wrapper)
    yield from _of_arguments(place, inner)
    if isinstance(inner, PartitionedOptimizer):
        parts = [part.optimizer for part in inner._held.parts]
    elif not (parts := list(getattr(inner, "optimizers", ()))):  # of Keras's `MultiOptimizer`
        yield from _of_value(f"{place}.learning_rate", keras_private.learning_rate_source(inner))
    for number, part in enumerate(parts):
        yield from _of_optimizer(f"{place}.parts[{number}]", part)
    for number, group in enumerate(getattr(inner, "groups", ())):
        for name in ("rate_scale", "decay_scale"):
            setting = Setting(getattr(group, name), partial(setattr, group, name), is_state=True)
            yield f"{place}.groups[{number}].{name}", setting


def _of_arguments(place: str, optimizer: Any) -> Iterator[tuple[str, Setting]]:
    # A compiled step does not notice a change in one of Keras's own.
    is_heeded = isinstance(optimizer, RowAwareOptimizer) or keras.backend.backend() == "torch"
    for attribute, value in _arguments(optimizer).items():
        name = f"{place}.{argument_name(attribute)}"
        if is_heeded and isinstance(value, bool | int | float | None):
            yield name, Setting(value, partial(setattr, optimizer, attribute))
        else:
            yield from _of_value(name, value)


def _of_value(name: str, value: Any) -> Iterator[tuple[str, Setting]]:
    if isinstance(value, keras.Variable) and len(value.shape) == 0:
        # By way of text, a float32's 0.1 stays 0.1.
        yield name, Setting(float(str(fetched(value)[()])), value.assign, is_state=True)
    else:
        yield from (
            (each, Setting(plain)) for each, plain in described(name, as_given(value)).items()
        )


def _arguments(owner: Any) -> Values:
    """Those of its constructors that it keeps as attributes."""
    names = (setting_names(type(owner)) | {"learning_rate"}) - _ABOUT_SPEED_OR_OUTPUT
    return {name: x for name, x in getattr(owner, "__dict__", {}).items() if name in names}


def described(name: str, value: Any, depth: int = _DEEPEST) -> Values:
    """As plain values. An object gives the name of its class, and its arguments beside that."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool | int | float | str | None):
        return {name: value}
    if isinstance(value, Mapping | list | tuple) and all(map(_is_number, _items(value))):
        return {name: repr(dict(value) if isinstance(value, Mapping) else list(value))}
    if not depth or isinstance(value, keras.Layer | keras.Optimizer | keras.Variable):
        return {}
    if isinstance(value, Mapping | list | tuple):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        own, inner = {}, {f"{name}[{key!r}]": x for key, x in pairs}
    else:
        own = {name: getattr(value, "__name__", type(value).__name__)}
        inner = {f"{name}.{argument_name(key)}": x for key, x in _arguments(value).items()}
    for inner_name, inner_value in inner.items():
        own |= described(inner_name, inner_value, depth - 1)
    return own


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def of_model(model: Any) -> Values:
    """Its loss, and the layers' numbers that no weight's shape shows, such as a dropout's rate."""
    values = described("loss", getattr(model, "loss", None))
    for name, layer in _numbered(keras_private.all_layers(model)):
        for attribute, value in _arguments(layer).items():
            if isinstance(value, float | keras.regularizers.Regularizer):
                values |= described(f"{name}.{attribute}", value)
    return values


def of_run(arguments: Values, run: Run) -> Values:
    """Of the callbacks, only Keras's count, whose arguments are known to stay as given."""
    given = {name: arguments[name] for name in _OF_FIT}
    for kind, data in (("data", run.feed), ("validation_data", run.validation)):
        joint = run.workers.joint_description("x" if kind == "data" else kind, data.description())
        given |= {f"{kind}.{name}": value for name, value in joint.items()}
    values = {each: x for name in given for each, x in described(name, given[name]).items()}
    listed = run.others
    for name, callback in _numbered([x for x in listed if type(x).__module__.startswith("keras.")]):
        for attribute, value in _arguments(callback).items():
            if type(value) in (int, float) or attribute == "monitor":
                # Keras negates this one in the first epoch.
                values[f"{name}.{attribute}"] = abs(value) if attribute == "min_delta" else value
    return values


def _numbered(objects: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """By their classes. The names that Keras makes up depend on what a process has built before."""
    seen = Counter[str]()
    for each in objects:
        name = type(each).__name__
        yield f"{name}[{seen[name]}]" if seen[name] else name, each
        seen[name] += 1
