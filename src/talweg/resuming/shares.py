"""Sharing each batch of arrays out among the workers of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from talweg._core import checks
from talweg._core.keras_hooks import patches
from talweg.backend import processes


class Shares:
    """A last batch that does not divide goes to every worker whole, so that no sample is lost.

    Attributes:
        is_whole: Whether the batch that Keras has just read is such a one.
    """

    def __init__(self, model: Any) -> None:
        self._part, self._parts, self._unit = processes.batch_share()
        self._batches_at_once = model.steps_per_execution
        self.is_whole = False

    def check(self, samples: int, batch_size: int, is_training: bool) -> None:
        if is_training and batch_size % self._unit:
            expected = f"a multiple of {self._unit}, as it is shared out among so many replicas"
            checks.reject("batch_size", batch_size, expected)
        if self._batches_at_once > 1 and (samples % self._unit or batch_size % self._unit):
            expected = (
                f"1, as {self._unit} replicas cannot share {samples} samples in batches of "
                f"{batch_size} evenly"
            )
            checks.reject("steps_per_execution", self._batches_at_once, expected)

    def own(self, size: int) -> slice:
        """Of a batch that Keras is reading."""
        self.is_whole, length = bool(size % self._unit), size // self._parts
        start = self._part * length
        return slice(0, size) if self.is_whole else slice(start, start + length)

    @contextmanager
    def fed_as_they_are(self) -> Iterator[None]:
        """Keras would deal the batches out once more, and JAX would join whole ones end to end."""
        if (distribution := keras.distribution.distribution()) is None:
            yield
            return
        was_sharding, distribution.auto_shard_dataset = distribution.auto_shard_dataset, False
        try:
            with patches.replicating_batches(distribution, lambda: self.is_whole):
                yield
        finally:
            distribution.auto_shard_dataset = was_sharding
