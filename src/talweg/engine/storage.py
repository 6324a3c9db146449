"""An optimizer's part of a Keras weights file."""

from typing import Any, TypeAlias

import numpy as np

from talweg._core.variables import path_of
from talweg.backend import Variable
from talweg.engine import rounding

NamedState: TypeAlias = dict[str, Any]

# Keras's scaler stores four numbers of its own, and then the inner optimizer's variables.
_SCALER_LOST = (
    "The optimizer was saved inside the loss scaler that Keras adds under `mixed_float16`. Its "
    "state is loaded, but that scaler is gone: set the global policy before loading, or compile "
    "with `talweg.optimizers.LossScaleOptimizer`, which is saved with the model."
)


class Storage:
    """Writes variables under "0", "1", ... as Keras does, and named state beside them."""

    def __init__(self) -> None:
        self.before_build: list[Variable] = []
        self._waiting: NamedState = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def take_waiting(self) -> NamedState:
        """What was loaded before the optimizer was built."""
        waiting, self._waiting = self._waiting, {}
        return waiting

    def save(self, optimizer: Any, store: Any) -> None:
        if not self._waiting:
            for position, variable in enumerate(optimizer.stored_variables()):
                store[str(position)] = variable.numpy()
        for key, value in (self._waiting or optimizer.named_state()).items():
            store[key] = value

    def load(self, optimizer: Any, store: Any) -> str | None:
        """Load what fits as a whole, and return what the user should know, if anything."""
        keys = list(store.keys())
        saved = [store[str(position)] for position in range(sum(key.isdigit() for key in keys))]
        variables = optimizer.stored_variables()
        if not keys:  # a file of weights alone
            return None
        self._waiting = {}
        if not optimizer.built and len(saved) > len(variables):
            self._waiting = {key: np.array(store[key]) for key in keys}
            return None
        if saved and len(saved) == len(self.before_build) and not np.any(saved[0]):
            variables = self.before_build  # it was saved before its first step
        shapes = [tuple(value.shape) for value in saved]
        problem = None
        if shapes[:4] == [()] * 4 and not _difference(shapes[4:], variables):
            saved, problem = saved[4:], _SCALER_LOST
        elif difference := _difference(shapes, variables):
            return f"The saved optimizer state was not loaded, as it does not fit: {difference}"
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(rounding.converted(value, variable.dtype))
        optimizer.load_named_state({k: np.array(store[k]) for k in keys if not k.isdigit()})
        return problem


def _difference(shapes: list[tuple[int, ...]], variables: list[Variable]) -> str | None:
    if len(shapes) != len(variables):
        return f"it has {len(shapes)} variables, and the optimizer has {len(variables)}."
    for shape, variable in zip(shapes, variables, strict=True):
        if shape != tuple(variable.shape):
            return f"it has shape {shape} for {path_of(variable)!r}, not {tuple(variable.shape)}."
    return None
