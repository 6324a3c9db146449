"""Keras's `use_ema`, clocked by real updates."""

from collections.abc import Sequence
from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, Variable, native
from talweg.engine.update.parameter import Parameter


def update_averages(
    optimizer: Any, parameters: Sequence[Parameter], updates: Tensor, frozen: frozenset[int]
) -> None:
    frequency, updates = optimizer.ema_overwrite_frequency, native.placed(updates)
    for parameter, average in zip(parameters, keras_private.ema_averages(optimizer), strict=True):
        if average is None or id(parameter.variable) in frozen:
            continue
        weight = native.tensor(parameter.variable, parameter.dtype)
        momentum = native.tensor(updates > 0, parameter.dtype) * optimizer.ema_momentum
        mean = momentum * native.tensor(average, parameter.dtype) + (1 - momentum) * weight
        native.write(average, mean)
        if frequency:
            due = (updates + 1) % frequency == 0
            native.write(parameter.variable, native.where(due, mean, weight))


def overwrite_weights(optimizer: Any, variables: Sequence[Variable]) -> None:
    """As Keras does after `fit`, but for any of the weights, and so that wrappers notice."""
    for variable in variables:
        place = keras_private.position(optimizer, variable)
        average = None if place is None else keras_private.ema_averages(optimizer)[place]
        if average is not None:
            variable.assign(native.copy(native.read(average)))
