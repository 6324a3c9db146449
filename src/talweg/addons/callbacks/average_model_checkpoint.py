"""`tfa.callbacks.AverageModelCheckpoint`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.nesting import find_all


class AverageModelCheckpoint(keras_private.SaveHook, keras.callbacks.ModelCheckpoint):
    """`ModelCheckpoint` that saves the averages of a `MovingAverage` or an `SWA`.

    Args:
        update_weights: Whether training goes on from the averages too.
        filepath: Where to save, as in `keras.callbacks.ModelCheckpoint`.
        *arguments: The further arguments of `ModelCheckpoint`.
        **keywords: The same, by name.

    Example:
        >>> import tempfile
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model.compile(talweg.addons.optimizers.MovingAverage("sgd"), "mse")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     saver = talweg.addons.callbacks.AverageModelCheckpoint(False, f"{folder}/a.keras")
        ...     history = model.fit(np.ones((4, 3)), np.ones((4, 1)), callbacks=[saver], verbose=0)
    """

    def __init__(
        self, update_weights: bool, filepath: Any, *arguments: Any, **keywords: Any
    ) -> None:
        super().__init__(filepath, *arguments, **keywords)
        self.update_weights = checks.flag("update_weights", update_weights)

    def _averaging(self) -> list[AveragedOptimizerWrapper]:
        optimizers = find_all(self.model.optimizer, AveragedOptimizerWrapper)  # type: ignore[type-abstract]
        if not optimizers:
            raise TypeError(
                "AverageModelCheckpoint needs an averaging optimizer, such as `MovingAverage` or "
                f"`SWA`. Received: {self.model.optimizer!r}"
            )
        return optimizers

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._averaging()

    @contextmanager
    def while_saving(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._averaging():
                if self.update_weights:
                    optimizer.assign_average_vars(self.model.trainable_variables)
                else:
                    stack.enter_context(optimizer.averaged())
            yield
