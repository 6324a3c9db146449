"""The places in which a model holds optimizers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private

_DEEPEST = 3  # of the containers in an attribute


def optimizer_of(model: Any) -> Any:
    return getattr(model, "optimizer", None)


def optimizers_of(model: Any) -> dict[str, Any]:
    """By their attributes' names, behind the number of the layer unless that is the model."""
    found = {id(main): ("optimizer", main)} if (main := optimizer_of(model)) is not None else {}
    for number, layer in enumerate(keras_private.all_layers(model)):
        for name, value in _attributes(layer):
            for place, optimizer in _within(
                value, f"{number}/{name}" if number else name, _DEEPEST
            ):
                found.setdefault(id(optimizer), (place, optimizer))
    return dict(found.values())


def _attributes(layer: Any) -> list[tuple[str, Any]]:
    """Without TensorFlow's own record of them."""
    return sorted(item for item in vars(layer).items() if not item[0].startswith("_self_"))


def _within(value: Any, place: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.optimizers.Optimizer):
        yield place, value
    elif depth and isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int | float):  # a vocabulary may be long
                yield from _within(item, f"{place}[{key}]", depth - 1)


@contextmanager
def standing_in(model: Any, stand_ins: Mapping[int, Any]) -> Iterator[None]:
    """Put other optimizers in those places, each by the `id` of the one that it replaces."""
    originals = []
    for layer in keras_private.all_layers(model):
        for name, value in _attributes(layer):
            if (new := _replaced(value, stand_ins, _DEEPEST)) is not value:
                originals.append((layer, name, value))
                vars(layer)[name] = new
    try:
        yield
    finally:
        for layer, name, value in originals:
            vars(layer)[name] = value


def _replaced(value: Any, stand_ins: Mapping[int, Any], depth: int) -> Any:
    """The value itself if nothing in it is replaced; containers are copied, not changed."""
    if id(value) in stand_ins:
        return stand_ins[id(value)]
    if not depth or not isinstance(value, list | tuple | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_replaced(item, stand_ins, depth - 1) for item in old]
    if all(ours is theirs for ours, theirs in zip(new, old, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(new)
