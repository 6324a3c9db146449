"""Keras's `use_ema`, clocked by real updates."""

from collections.abc import Sequence

import keras

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, Variable, native
from talweg.engine.update.parameter import Parameter
from talweg.engine.update.settings import Ema


def update_averages(
    ema: Ema, parameters: Sequence[Parameter], updates: Tensor, frozen: frozenset[int]
) -> None:
    updates = native.placed(updates)
    for parameter in parameters:
        if (average := parameter.ema_average) is None or id(parameter.variable) in frozen:
            continue
        weight = native.tensor(parameter.variable, parameter.dtype)
        momentum = native.tensor(updates > 0, parameter.dtype) * ema.momentum
        mean = momentum * native.tensor(average, parameter.dtype) + (1 - momentum) * weight
        native.write(average, mean)
        if ema.overwrite_frequency:
            due = (updates + 1) % ema.overwrite_frequency == 0
            native.write(parameter.variable, native.where(due, mean, weight))


def overwrite_weights(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """As Keras does after `fit`, but for any of the weights, and so that wrappers notice."""
    for variable in variables:
        place = keras_private.position(optimizer, variable)
        average = None if place is None else keras_private.ema_averages(optimizer)[place]
        if average is not None:
            variable.assign(native.copy(native.read(average)))
