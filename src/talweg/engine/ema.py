"""Keras's `use_ema`, clocked by real updates."""

from collections.abc import Sequence
from typing import Any

from talweg._core import keras_private
from talweg.backend import Tensor, native
from talweg.engine.parameter import Parameter


def update_averages(optimizer: Any, parameters: Sequence[Parameter], updates: Tensor) -> None:
    frequency, updates = optimizer.ema_overwrite_frequency, native.placed(updates)
    for parameter, average in zip(parameters, keras_private.ema_averages(optimizer), strict=True):
        if average is None:
            continue
        weight = native.tensor(parameter.variable, parameter.dtype)
        momentum = native.tensor(updates > 0, parameter.dtype) * optimizer.ema_momentum
        mean = momentum * native.tensor(average, parameter.dtype) + (1 - momentum) * weight
        native.write(average, mean)
        if frequency:
            due = (updates + 1) % frequency == 0
            native.write(parameter.variable, native.where(due, mean, weight))
