"""A Python generator as a `Stream`."""

from collections.abc import Iterator
from typing import Any

from talweg.backend.streams.stream import Batches, Stream


class GeneratorStream(Stream):
    has_one_pass = True

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        return self._generator

    def shuffles(self) -> bool:
        return True  # in that it goes on where it was

    def for_keras(self, batches: Batches) -> Any:
        return batches()
