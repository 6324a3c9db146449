"""Feeding from data whose batches can be read in any order: arrays, and a `PyDataset`."""

from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks.callers import RunningFit
from talweg.resuming import randomness
from talweg.resuming.arrays import ArrayBatches
from talweg.resuming.feed import (
    BATCHES_TO_COMPARE,
    Feed,
    describe_batches,
    digest_of,
    telling_pair,
)
from talweg.resuming.shares import Shares


class DatasetBatches:
    """A `PyDataset`. What it draws from the global generators follows from the seed."""

    def __init__(self, dataset: Any, shuffle: bool | str, seed: int) -> None:
        self.dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self.num_batches: int | None = dataset.num_batches
        # Threads share the generators, so they cannot each have a seed.
        self.is_seeded = dataset.workers <= 1 or dataset.use_multiprocessing
        self._order: tuple[Any, Any] = None, None

    def batch(self, number: int, index: int) -> Any:
        if self._shuffle and self.num_batches:
            if (order := self._order)[0] != (key := (number, self.num_batches)):
                generator = np.random.default_rng([self._seed, number])
                order = self._order = key, generator.permutation(self.num_batches)
            index = int(order[1][index])
        seed = randomness.seed_for(self._seed, number, index)
        with randomness.seeded(seed) if self.is_seeded else nullcontext():
            return self.dataset[index]

    def unshuffled(self, index: int) -> Any:
        with randomness.seeded(randomness.seed_for(index)):
            return self.dataset[index]

    def description(self) -> dict[str, Any]:
        return describe_batches(self.num_batches, self.unshuffled(0))

    def turn_to(self, epoch: int) -> None:
        """Its hooks are called for each epoch in turn, also those that a resume passes over."""
        with randomness.seeded(randomness.seed_for(self._seed, epoch)):
            if epoch:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()
        self.num_batches = self.dataset.num_batches


class Stretch(keras.utils.PyDataset):
    """The rest of an epoch. Keras asks for its length anew when the epoch begins.

    Attributes:
        first: The position of its first batch, in the passes laid end to end.
        peeks: The batches that stand in for all, for as long as Keras only peeks.
    """

    def __init__(self, batches: ArrayBatches | DatasetBatches, steps: int, **workers: Any) -> None:
        super().__init__(**workers)
        self.batches, self.first, self.length = batches, 0, steps
        self.peeks: list[Any] = []
        self._shares: Shares | None = None

    def share_out(self, shares: Shares, is_training: bool) -> None:
        """A dataset's batches are the worker's own already."""
        if isinstance(self.batches, ArrayBatches):
            self.batches.check(shares, is_training)
            self._shares = shares

    @property
    def num_batches(self) -> int:
        return self.length

    def read(self, index: int, shares: Shares | None = None) -> Any:
        position, length = self.first + index, self.batches.num_batches
        number, index = divmod(position, length) if length else (0, position)
        if isinstance(self.batches, ArrayBatches):
            return self.batches.batch(number, index, shares)
        return self.batches.batch(number, index)

    def __getitem__(self, index: int) -> Any:
        return self.peeks[index % len(self.peeks)] if self.peeks else self.read(index, self._shares)


class IndexedFeed(Feed):
    steps: int

    def __init__(
        self, batches: ArrayBatches | DatasetBatches, steps_per_epoch: int | None, seed: int
    ) -> None:
        if not (steps := steps_per_epoch or batches.num_batches):
            raise ValueError("A `PyDataset` without a length needs `steps_per_epoch`.")
        super().__init__(steps, seed)
        names = ("workers", "use_multiprocessing", "max_queue_size")
        workers = {}
        if isinstance(batches, DatasetBatches):
            workers = {name: getattr(batches.dataset, name) for name in names}
        self._batches, self._stretch = batches, Stretch(batches, steps, **workers)
        self._is_by_passes, self._epoch, self._length_of_epoch = not steps_per_epoch, -1, steps

    def description(self) -> dict[str, Any]:
        self._turn_to(0, is_compared=False)
        return self._batches.description()

    def share_out(self, shares: Shares) -> None:
        self._stretch.share_out(shares, is_training=True)

    def start(self, epoch: int, batch: int) -> Any:
        self._turn_to(0, is_compared=False)
        count = min(BATCHES_TO_COMPARE, self._batches.num_batches or BATCHES_TO_COMPARE)
        self._stretch.peeks = telling_pair(list(map(self._batches.unshuffled, range(count))))
        for known in sorted({epoch, *self.first_batches}):
            if known <= epoch:
                self._turn_to(known)
        if batch >= self._length_of_epoch:
            raise ValueError(f"The data ends before batch {batch} of epoch {epoch}.")
        if digest_of(self.sample()) != digest_of(self.sample()):
            self._warn(
                "asked twice for one batch, it gives two. Draw from the global generators of NumPy "
                "or Python, which are seeded for each batch unless `workers` are threads"
            )
        return self._stretch

    def sample(self) -> Any:
        return self._stretch.read(0)

    def _turn_to(self, epoch: int, is_compared: bool = True) -> None:
        batches = self._batches
        while self._epoch < epoch:
            self._epoch += 1
            if isinstance(batches, DatasetBatches):
                batches.turn_to(self._epoch)
        if batches.num_batches == 0:
            raise ValueError(f"The `PyDataset` has no batch in epoch {epoch}.")
        length = batches.num_batches if self._is_by_passes and batches.num_batches else self.steps
        if length > self.steps:
            self._warn_of_surplus(self.steps)
        self._stretch.first, self._length_of_epoch = epoch * length, min(length, self.steps)
        if is_compared:
            self._note_first_batch(epoch, self.sample())

    def begin_epoch(self, epoch: int, batch: int, fit: RunningFit | None) -> None:
        self._turn_to(epoch, is_compared=epoch > self._epoch)
        stretch = self._stretch
        stretch.first, stretch.length = stretch.first + batch, self._length_of_epoch - batch
        stretch.peeks = []

    def has_more(self, batches: int) -> bool:
        return batches < self._length_of_epoch
