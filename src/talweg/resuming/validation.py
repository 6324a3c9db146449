"""When a run validates, and on what."""

from dataclasses import dataclass, replace
from typing import Any

import keras

from talweg._core import checks
from talweg.backend.streams import stream_of
from talweg.resuming import arrays
from talweg.resuming.indexed import Stretch
from talweg.resuming.workers import Workers


@dataclass(frozen=True)
class Validation:
    """
    Attributes:
        epochs: Keras's `validation_freq`.
        every: The batches between two validations, if those do not wait for an epoch's end.
        own_batches: Among several workers, this one's share of `data`, if that is arrays.
    """

    data: Any
    steps: int | None
    batch_size: int | None
    epochs: int | list[int]
    every: int | None
    own_batches: Stretch | None = None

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

    def among(self, workers: Workers) -> "Validation":
        """A worker that had more batches than another would wait for it for good."""
        if (shares := workers.shares) is None or (data := self.data) is None:
            return self
        if self._is_of_arrays():
            given = arrays.as_arrays(tuple(data))
            samples = range(arrays.count_samples(given))
            batches = arrays.ArrayBatches(given, samples, self.batch_size or 32, False, 0)
            data = Stretch(batches, batches.num_batches)
        if isinstance(data, Stretch):
            data.share_out(shares, is_training=False)
            return replace(self, own_batches=data)
        length = stream.length if (stream := stream_of(data)) else data.num_batches
        counts = workers.team.gather(min(filter(None, (length, self.steps)), default=None))
        if None in counts or len(set(counts)) > 1:
            raise ValueError(
                "All workers need equally many batches of `validation_data`. Give "
                f"`validation_steps` that each of them has. Received: lengths {counts}"
            )
        return self

    def _is_of_arrays(self) -> bool:
        leaves = [leaf for leaf in keras.tree.flatten(self.data) if leaf is not None]
        return bool(leaves) and all(hasattr(leaf, "shape") for leaf in leaves)

    def follows_epoch(self, epoch: int) -> bool:
        if self.data is None:
            return False
        if isinstance(self.epochs, list):
            return epoch + 1 in self.epochs
        return (epoch + 1) % self.epochs == 0

    def description(self) -> dict[str, Any]:
        """Of arrays alone: to read a dataset might change what it gives next."""
        return arrays.describe(arrays.as_arrays(self.data)) if self._is_of_arrays() else {}

    def scores(self, model: Any, listed: keras.callbacks.CallbackList) -> dict[str, Any]:
        data = self.data if self.own_batches is None else self.own_batches
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        options = {"batch_size": self.batch_size, "steps": self.steps, "return_dict": True}
        scores = model.evaluate(x=x, y=y, sample_weight=weights, callbacks=listed, **options)
        return {f"val_{name}": score for name, score in scores.items()}
