"""Which of a model's weights training changes."""

from collections.abc import Iterable
from typing import Any

from talweg._core.keras_hooks import keras_private, layer_state
from talweg.checkpoints import lora


def describe(model: Any, optimizers: Iterable[Any]) -> list[dict[str, Any]]:
    """The trainable weights, those frozen since an optimizer's build, and their layers' state."""
    built = (keras_private.built_variables(each) for each in optimizers if each.built)
    changing = {id(weight) for weights in (model.trainable_weights, *built) for weight in weights}
    for layer in keras_private.all_layers(model):
        learns = layer.trainable or any(id(w) in changing for w in layer_state.own_weights(layer))
        if learns and not layer.quantization_mode:  # whose frozen kernel would count as state
            changing.update(map(id, layer_state.own_state(layer)))
    scales = lora.scales(model)
    return [
        {"place": place, "name": _name(weight), "lora_scale": scales.get(id(weight))}
        for place, weight in enumerate(model.weights)
        if id(weight) in changing
    ]


def _name(weight: Any) -> str:
    return "/".join(weight.path.split("/")[-2:])
