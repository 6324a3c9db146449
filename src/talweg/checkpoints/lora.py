"""The LoRA factors of Keras's layers."""

from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable


def factors(layer: Any) -> list[Variable]:
    """The two, or none."""
    has_lora = vars(layer).get("lora_enabled")
    found = [w for w in layer.weights if w.name.startswith("lora_")] if has_lora else []
    return found if len(found) == 2 else []


def scale(layer: Any) -> float:
    """What the product of its factors is multiplied by."""
    return float(getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank)


def scales(model: Any) -> dict[int, float]:
    """By the `id` of each factor."""
    layers = keras_private.all_layers(model)
    return {id(factor): scale(layer) for layer in layers for factor in factors(layer)}
