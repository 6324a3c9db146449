"""A dataset or loader of Grain's as a `Stream`. Each pass over one is the same."""

import sys
from collections.abc import Iterator
from typing import Any

import grain
import keras
import numpy as np

from talweg.backend.streams.stream import Batches, Stream


def is_of_grain(source: Any) -> bool:
    return isinstance(source, grain.MapDataset | grain.IterDataset | grain.DataLoader)


class GrainStream(Stream):
    def __init__(self, source: Any) -> None:
        self._source = source
        self.is_endless = isinstance(source, grain.MapDataset) and len(source) == sys.maxsize

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._source)
        return batches

    def why_not_reproducible(self) -> str | None:
        twice = (keras.tree.flatten(next(iter(self._source), None)) for _ in range(2))
        if all(map(np.array_equal, *twice)):
            return None
        return "read twice, it begins with two different batches. Use `random_map` and a seed"

    def shuffles(self) -> bool:
        return False

    def for_keras(self, batches: Batches) -> Any:
        return _Epochs(batches)


class _Epochs(grain.IterDataset):
    def __init__(self, batches: Batches) -> None:
        super().__init__()
        self._batches = batches

    def __iter__(self) -> Any:
        return _Epoch(self._batches())


class _Epoch(grain.DatasetIterator):
    """It has no state to offer, as the run keeps its own place."""

    def __init__(self, batches: Iterator[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError
