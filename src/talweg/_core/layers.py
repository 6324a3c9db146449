"""Walking a model's layers."""

import re
from collections.abc import Iterator
from typing import Any

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable

# Libraries write their own, and those share no base class: `LlamaLayerNorm`, `RmsNorm2d`.
_NORMALIZATION = re.compile(r"(Norm|Normalization|LayerScale)(\d[dD]|Gated|Layer)?$")


def is_normalization(layer: Any) -> bool:
    has_name = any(_NORMALIZATION.search(cls.__name__) for cls in type(layer).__mro__)
    return has_name and not isinstance(layer, keras.layers.Wrapper)


def check_built(model: Any, function: str) -> None:
    if not isinstance(model, keras.Layer):
        checks.reject("model", model, "a Keras model or layer")
    if not model.weights:
        raise ValueError(
            f"`{function}` reads the model's weights, and {model.name!r} has none yet. Give it an "
            "`Input`, or call it once."
        )


def children_of(layer: Any) -> list[Any]:
    """Those with weights; for a functional model, from the input to the output."""
    return [child for child in keras_private.child_layers(layer) if child.weights]


def own_weights(layer: Any) -> list[Variable]:
    of_children = {id(v) for child in children_of(layer) for v in child.weights}
    return [variable for variable in layer.weights if id(variable) not in of_children]


def in_order(
    layer: Any, arranged: dict[int, list[Any]] | None = None, seen: set[int] | None = None
) -> Iterator[Any]:
    """Each layer once, before those within it. `arranged` has some layers' children, by `id`."""
    seen = set() if seen is None else seen
    if id(layer) not in seen:
        seen.add(id(layer))
        yield layer
        for child in (arranged or {}).get(id(layer)) or children_of(layer):
            yield from in_order(child, arranged, seen)
