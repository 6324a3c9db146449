"""`tfa.callbacks.AverageModelCheckpoint`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from talweg._core import checks, keras_private
from talweg.addons.uncovered import refusal
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.base import find

__all__ = ["AverageModelCheckpoint"]
__getattr__ = refusal("tfa.callbacks")


class AverageModelCheckpoint(keras_private.SaveHook, keras.callbacks.ModelCheckpoint):
    """`ModelCheckpoint` that saves the averaged weights.

    Args:
        update_weights: Whether training goes on from the averages too.
        filepath: As in `keras.callbacks.ModelCheckpoint`, like all further arguments.
    """

    def __init__(
        self, update_weights: bool, filepath: Any, *arguments: Any, **keywords: Any
    ) -> None:
        super().__init__(filepath, *arguments, **keywords)
        self.update_weights = checks.flag("update_weights", update_weights)

    def _averaging(self) -> Any:
        optimizer = find(self.model.optimizer, AveragedOptimizerWrapper)  # type: ignore[type-abstract]
        if optimizer is None:
            raise TypeError(
                "AverageModelCheckpoint needs an averaging optimizer, such as `MovingAverage` or "
                f"`SWA`. Received: {self.model.optimizer!r}"
            )
        return optimizer

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._averaging()

    def while_saving(self) -> AbstractContextManager[Any]:
        if self.update_weights:
            self._averaging().assign_average_vars(self.model.trainable_variables)
        scope: AbstractContextManager[Any] = self._averaging().averaged()
        return nullcontext() if self.update_weights else scope
