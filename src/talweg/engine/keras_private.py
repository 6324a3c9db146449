"""The one place that touches the underscore attributes of `keras.optimizers.Optimizer`.

Each is named in `tests/test_private_hooks.py`, so a Keras release that moves one fails there.
"""

from typing import Any

from talweg.backend import Variable


def call_counter(optimizer: Any) -> Variable:
    """Counts calls of `apply`, where `iterations` counts real updates."""
    return optimizer._iterations


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def built_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int | None:
    """The variable's place in `built_variables`, whichever replica's copy it is."""
    place: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return place


def accumulators(optimizer: Any) -> list[Variable]:
    return list(optimizer._accumulated_gradients)


def ema_averages(optimizer: Any) -> list[Variable]:
    """The averages of `use_ema`, which `keras.callbacks.SwapEMAWeights` looks for too."""
    return list(optimizer._model_variables_moving_average)


def layout(variable: Variable) -> Any:
    """How `keras.distribution` shards the variable, if at all."""
    return getattr(variable, "_layout", None)
