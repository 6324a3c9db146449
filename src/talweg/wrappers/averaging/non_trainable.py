"""Second values for a model's non-trainable weights, such as batch-norm statistics.

An optimizer is never given these weights, and on JAX cannot reach them within a step, so the
values are kept on the host, and the model is introduced from outside.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks.watching import Watcher, own_writes, watch
from talweg.backend import Tensor, Variable
from talweg.engine.state.waiting import NamedState


class NonTrainableValues(Watcher):
    """The averaged values while the model holds the live ones, and the other way round."""

    def __init__(self, is_swapped: Callable[[], bool]) -> None:
        self._is_swapped = is_swapped
        self.weights: list[Variable] | None = None
        self.values: list[np.ndarray[Any, Any]] = []
        self.updates = 0

    def attach(self, model: Any, but_for: Sequence[Variable]) -> None:
        """`but_for` are the optimizer's own weights, which may have been frozen since."""
        own = set(map(id, but_for))
        weights = [
            weight
            for weight in model.non_trainable_weights
            if keras.backend.is_float_dtype(weight.dtype) and id(weight) not in own
        ]
        shapes, stored = ([tuple(x.shape) for x in xs] for xs in (weights, self.values))
        if self.values and shapes != stored:
            raise ValueError(
                f"The optimizer holds values for non-trainable weights of shapes {stored}. "
                f"Received: a model whose non-trainable weights have shapes {shapes}"
            )
        self.weights = weights
        for weight in weights:
            watch(weight, self)

    def current(self) -> list[np.ndarray[Any, Any]]:
        return [_on_host(weight) for weight in self.weights or ()]

    def before_assign(self, variable: Variable, value: Tensor) -> None:
        if self.values and self._is_swapped():
            pairs = zip(self.weights or (), self.values, strict=False)
            self.values = [_on_host(value) if w is variable else held for w, held in pairs]

    def swap(self) -> None:
        if self.values and self.weights:
            held = self.current()
            self.assign(self.weights)
            self.values = held

    def assign(self, variables: Sequence[Variable]) -> None:
        wanted = {id(variable) for variable in variables}
        with own_writes():
            for weight, value in zip(self.weights or (), self.values, strict=False):
                if id(weight) in wanted:
                    weight.assign(value)

    def named_state(self, prefix: str) -> NamedState:
        state: NamedState = {f"{prefix}_{i}": value for i, value in enumerate(self.values)}
        return state and state | {f"{prefix}_updates": np.asarray(self.updates)}

    def load_named_state(self, prefix: str, state: NamedState) -> None:
        self.values = []
        while (key := f"{prefix}_{len(self.values)}") in state:
            self.values.append(state[key])
        self.updates = int(state.get(f"{prefix}_updates", 0))


def _on_host(value: Tensor) -> np.ndarray[Any, Any]:
    array = keras.ops.convert_to_numpy(value)
    return np.array(array, "float64" if array.dtype == "float64" else "float32")
