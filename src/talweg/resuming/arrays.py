"""Batches from arrays, in an order that follows from a seed."""

import math
from typing import Any

import keras
import numpy as np

from talweg.backend.streams.sparse import irregular_samples
from talweg.resuming.feed import digest_of
from talweg.resuming.shares import Shares

_MOST_BYTES_IN_DIGEST = 64_000_000


class ArrayBatches:
    def __init__(
        self, arrays: Any, samples: range, batch_size: int, shuffle: bool | str, seed: int
    ) -> None:
        self._arrays, self._samples, self._batch_size = arrays, samples, batch_size
        self._shuffle, self._seed = shuffle, seed
        self.num_batches = math.ceil(len(samples) / batch_size)
        self._order: tuple[int, Any] = -1, None

    def check(self, shares: Shares, is_training: bool) -> None:
        shares.check(len(self._samples), self._batch_size, is_training)

    def batch(self, number: int, index: int, shares: Shares | None = None) -> Any:
        first, end = index * self._batch_size, (index + 1) * self._batch_size
        rows = self._samples[first:end]
        own = shares.own(len(rows)) if shares else slice(None)
        chosen: Any = slice(rows[own].start, rows[own].stop)
        if self._shuffle == "batch":
            generator = np.random.default_rng([self._seed, number, index])
            chosen = rows.start + generator.permutation(len(rows))[own]
        elif self._shuffle:
            if self._order[0] != number:
                generator = np.random.default_rng([self._seed, number])
                self._order = number, generator.permutation(len(self._samples))
            chosen = self._samples.start + self._order[1][first:end][own]
        return select(self._arrays, chosen)

    def unshuffled(self, index: int) -> Any:
        rows = self._samples[index * self._batch_size :][: self._batch_size]
        return select(self._arrays, slice(rows.start, rows.stop))

    def description(self) -> dict[str, Any]:
        return describe(self._arrays)


def as_arrays(data: Any) -> Any:
    arrays = keras.tree.map_structure(lambda x: x if x is None else _as_array(x), data)
    # `tf.data` would take a list for one tensor.
    return keras.tree.lists_to_tuples(arrays) if keras.backend.backend() == "tensorflow" else arrays


def _as_array(x: Any) -> Any:
    if irregular := irregular_samples(x):
        return irregular
    if not hasattr(x, "__array__"):
        raise TypeError(
            "`fit` takes arrays, a `PyDataset`, a `tf.data.Dataset`, a `DataLoader`, a dataset of "
            f"Grain's or a generator. Received: {type(x)}"
        )
    if hasattr(x, "detach"):  # torch's, whose bfloat16 NumPy lacks
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    if hasattr(x, "iloc"):  # of pandas's, where columns of several kinds would give objects
        x = x.to_frame() if x.ndim == 1 else x
        x = x.astype(keras.config.floatx()) if any(d.kind == "f" for d in x.dtypes) else x
    array = np.asarray(x)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def count_samples(arrays: Any) -> int:
    counts = {x.shape[0] for x in keras.tree.flatten(arrays) if x is not None}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"All arrays must have the same samples. Received: lengths {counts}")
    return int(counts.pop())


def select(arrays: Any, chosen: Any) -> Any:
    def take(x: Any) -> Any:
        is_text = isinstance(x, np.ndarray) and x.dtype.hasobject
        if is_text and keras.backend.backend() == "tensorflow":
            return keras.ops.convert_to_tensor(x[chosen], "string")
        return x[chosen]

    return keras.tree.map_structure(lambda x: None if x is None else take(x), arrays)


def describe(arrays: Any) -> dict[str, Any]:
    """The digest takes evenly spaced samples of a large array, and of one that is not dense."""

    def part(x: Any) -> Any:
        is_plain = isinstance(x, np.ndarray) and not x.dtype.hasobject
        stride = x.nbytes // _MOST_BYTES_IN_DIGEST if is_plain else x.shape[0] // 256
        return x[:: stride + 1]

    parts = [part(x) for x in keras.tree.flatten(arrays) if x is not None]
    return {"samples": count_samples(arrays), "digest": digest_of(parts)}
