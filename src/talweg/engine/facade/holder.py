"""The base of the optimizers that hold others: wrappers, and those that have parts."""

from collections.abc import Iterable
from typing import Any

import keras

from talweg.backend import Variable
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.held import Held
from talweg.engine.state.waiting import NamedState

_PATHS_TO_HELD = (
    *("inner_optimizer", "optimizer", "_optimizer"),
    *("_tracked_parts", "parts", "default", "optimizer_specs"),
)


class HoldingOptimizer(RowAwareOptimizer):
    _held: Held

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that `dir` leads it to, and this one stores their state.
        return [name for name in super().__dir__() if name not in _PATHS_TO_HELD]

    def build_state(self, variables: list[Variable]) -> None:
        self._held.build(variables, holder=self)

    def start_state(self) -> None:
        self._held.start()

    def end_fit(self, variables: list[Variable]) -> None:
        self._held.end_fit(variables)

    def _keeps_live_weights(self) -> bool:
        return self._held.keeps_live_weights()

    def named_state(self) -> NamedState:
        return self._held.named_state()

    def load_named_state(self, state: NamedState) -> None:
        self._held.load_named_state(state)


def checked_inner(optimizer: Any, holder_name: str) -> keras.Optimizer:
    """An optimizer that another is to hold."""
    inner = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise TypeError(
            f"{holder_name} wraps a Keras optimizer: an instance or a name. "
            f"Received: optimizer={optimizer!r}"
        )
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"{holder_name} cannot wrap a LossScaleOptimizer, since `mixed_float16` would add a "
            "second one. Loss scaling goes outermost, and once: "
            f"`LossScaleOptimizer({holder_name.replace('LossScaleOptimizer', '')}(optimizer))`."
        )
    return inner
