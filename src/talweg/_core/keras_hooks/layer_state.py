"""Which of a layer's weights are its own, and which of those are state."""

from typing import Any

from talweg.backend import Variable


def own_weights(layer: Any) -> list[Variable]:
    """Without those of the layers within it."""
    return [*layer._trainable_variables, *own_state(layer)]


def own_state(layer: Any) -> list[Variable]:
    """Those made with `trainable=False`, such as statistics. A weight frozen later is not one."""
    return list(layer._non_trainable_variables)
