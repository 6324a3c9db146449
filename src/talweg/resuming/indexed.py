"""Feeding from data whose batches can be read in any order: arrays, and a `PyDataset`."""

import math
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from talweg.resuming import randomness
from talweg.resuming.feed import Feed, digest_of


class ArrayBatches:
    """Arrays as Keras's `fit` takes them, in an order that follows from the seed."""

    def __init__(self, arrays: Any, batch_size: int, shuffle: bool | str, seed: int) -> None:
        self._arrays, self._batch_size = arrays, batch_size
        self._shuffle, self._seed = shuffle, seed
        self._count = count_samples(arrays)
        self.num_batches = math.ceil(self._count / batch_size)
        self._order: tuple[int, Any] = -1, None

    def batch(self, number: int, index: int) -> Any:
        start = index * self._batch_size
        chosen: Any = slice(start, min(start + self._batch_size, self._count))
        if self._shuffle == "batch":
            generator = np.random.default_rng([self._seed, number, index])
            chosen = start + generator.permutation(chosen.stop - start)
        elif self._shuffle:
            if self._order[0] != number:
                generator = np.random.default_rng([self._seed, number])
                self._order = number, generator.permutation(self._count)
            chosen = self._order[1][chosen]
        return select(self._arrays, chosen)


def as_arrays(data: Any) -> Any:
    def convert(x: Any) -> Any:
        if x is None or hasattr(x, "tocsr"):
            return x if x is None else x.tocsr()
        if not hasattr(x, "__array__"):
            raise TypeError(
                "`KeepCheckpoints.fit` takes arrays, a `PyDataset`, a `tf.data.Dataset` or a "
                "`DataLoader`, as it cannot reproduce the order of other data. Wrap it in one of "
                f"those, or give the callback to `model.fit`. Received: {type(x)}"
            )
        if hasattr(x, "columns") and any(dtype.kind == "f" for dtype in x.dtypes):
            x = x.astype(keras.config.floatx())  # or columns of several kinds would give objects
        array = np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
        array = array[:, None] if hasattr(x, "to_frame") else array  # a column of pandas's
        is_float = array.dtype.kind == "f"
        return array.astype(keras.config.floatx(), copy=False) if is_float else array

    arrays = keras.tree.map_structure(convert, data)
    # `tf.data` would take a list for one tensor.
    return keras.tree.lists_to_tuples(arrays) if keras.backend.backend() == "tensorflow" else arrays


def count_samples(arrays: Any) -> int:
    counts = {x.shape[0] for x in keras.tree.flatten(arrays) if x is not None}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"All arrays must have the same samples. Received: lengths {counts}")
    return int(counts.pop())


def select(arrays: Any, chosen: Any) -> Any:
    def take(x: Any) -> Any:
        is_text = x.dtype.hasobject and keras.backend.backend() == "tensorflow"
        return keras.ops.convert_to_tensor(x[chosen], "string") if is_text else x[chosen]

    return keras.tree.map_structure(lambda x: None if x is None else take(x), arrays)


class DatasetBatches:
    """A `PyDataset`. What it draws from the global generators follows from the seed."""

    def __init__(self, dataset: Any, shuffle: bool | str, seed: int) -> None:
        self.dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self.num_batches: int | None = dataset.num_batches
        # Threads share the generators, so they cannot each have a seed.
        self.is_seeded = dataset.workers <= 1 or dataset.use_multiprocessing
        self._order: tuple[int, Any] = -1, None

    def batch(self, number: int, index: int) -> Any:
        if self._shuffle and self.num_batches:
            if (order := self._order)[0] != number:
                generator = np.random.default_rng([self._seed, number])
                order = self._order = number, generator.permutation(self.num_batches)
            index = int(order[1][index])
        seed = randomness.seed_for(self._seed, number, index)
        with randomness.seeded(seed) if self.is_seeded else nullcontext():
            return self.dataset[index]

    def turn_to(self, epoch: int) -> None:
        """Its hooks are called for each epoch in turn, also those that a resume passes over."""
        with randomness.seeded(randomness.seed_for(self._seed, epoch)):
            if epoch:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()


class Stretch(keras.utils.PyDataset):
    """The rest of an epoch. Keras asks for its length anew when the epoch begins."""

    def __init__(self, batches: ArrayBatches | DatasetBatches, steps: int, **workers: Any) -> None:
        super().__init__(**workers)
        self.batches, self.first, self.length = batches, 0, steps

    @property
    def num_batches(self) -> int:
        return self.length

    def place(self, position: int) -> tuple[int, int]:
        """The number of the pass, and of the batch in it."""
        length = self.batches.num_batches
        return divmod(position, length) if length else (0, position)

    def __getitem__(self, index: int) -> Any:
        return self.batches.batch(*self.place(self.first + index))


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
        self._stretch, self._epoch = Stretch(batches, steps, **workers), -1

    def start(self, epoch: int, batch: int) -> Any:
        for known in list(self.first_batches):
            if known <= epoch:
                self._turn_to(known)
        self._turn_to(epoch)
        if digest_of(self.sample()) != digest_of(self.sample()):
            self._warn(
                "asked twice for one batch, it gives two. Draw from the global generators of NumPy "
                "or Python, which are seeded for each batch unless `workers` are threads"
            )
        return self._stretch

    def sample(self) -> Any:
        return self._stretch[0]

    def _turn_to(self, epoch: int) -> None:
        batches, is_new = self._stretch.batches, epoch > self._epoch
        while self._epoch < epoch:
            self._epoch += 1
            if isinstance(batches, DatasetBatches):
                batches.turn_to(self._epoch)
        self._stretch.first = epoch * self.steps
        if is_new:
            self._note_first_batch(epoch, self.sample())

    def begin_epoch(self, epoch: int, batch: int) -> None:
        self._turn_to(epoch)
        self._stretch.first, self._stretch.length = epoch * self.steps + batch, self.steps - batch
