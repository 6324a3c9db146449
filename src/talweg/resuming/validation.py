"""When a run validates, and on what."""

from dataclasses import dataclass
from typing import Any

import keras

from talweg._core import checks
from talweg.resuming import arrays


@dataclass(frozen=True)
class Validation:
    """
    Attributes:
        epochs: Keras's `validation_freq`.
        every: The batches between two validations, if those do not wait for an epoch's end.
    """

    data: Any
    steps: int | None
    batch_size: int | None
    epochs: int | list[int]
    every: int | None

    @classmethod
    def taken_from(cls, arguments: dict[str, Any], every: int | None) -> "Validation":
        """Takes the arguments that concern it out of those of `fit`."""
        data, epochs = arguments.pop("validation_data", None), arguments.pop("validation_freq", 1)
        if every is not None:
            every = checks.integer("validate_every", every, 1)
            if data is None:
                checks.reject("validate_every", every, "None without data to validate on")
        if not isinstance(epochs, list):
            epochs = checks.integer("validation_freq", epochs, 1)
        size = arguments.pop("validation_batch_size", None) or arguments.get("batch_size")
        return cls(data, arguments.pop("validation_steps", None), size, epochs, every)

    def follows_epoch(self, epoch: int) -> bool:
        if self.data is None:
            return False
        if isinstance(self.epochs, list):
            return epoch + 1 in self.epochs
        return (epoch + 1) % self.epochs == 0

    def description(self) -> dict[str, Any]:
        """Of arrays alone: to read a dataset might change what it gives next."""
        leaves = [leaf for leaf in keras.tree.flatten(self.data) if leaf is not None]
        if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
            return {}
        return arrays.describe(arrays.as_arrays(self.data))

    def scores(self, model: Any, listed: keras.callbacks.CallbackList) -> dict[str, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self.data)
        options = {"batch_size": self.batch_size, "steps": self.steps, "return_dict": True}
        scores = model.evaluate(x=x, y=y, sample_weight=weights, callbacks=listed, **options)
        return {f"val_{name}": score for name, score in scores.items()}
