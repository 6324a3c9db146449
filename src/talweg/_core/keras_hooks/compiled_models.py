"""Finding a model from its optimizer, which `compile` tells nothing."""

import gc
from typing import Any

import keras


def models_compiled_with(optimizer: Any) -> list[Any]:
    """It searches all live objects, so it is for reports and never for a step."""
    # Not `isinstance`, which would wake lazy proxies.
    models = [each for each in gc.get_objects() if issubclass(type(each), keras.Model)]
    return [model for model in models if _holds(vars(model).get("optimizer"), optimizer)]


def _holds(outer: Any, optimizer: Any) -> bool:
    """Under mixed precision, `compile` puts a loss scaler around the one that it is given."""
    while outer is not None and outer is not optimizer:
        outer = getattr(outer, "inner_optimizer", None)
    return outer is optimizer
