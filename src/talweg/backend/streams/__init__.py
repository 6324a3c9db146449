"""A framework's own kind of data source, which Keras takes on every back end."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

Batches = Callable[[], Iterator[Any]]


class Stream(Protocol):
    """Batches that can only be read in order.

    Attributes:
        length: Of one pass; None if it is unknown or endless.
        is_endless: Whether that is known.
        draws_in_caller: Whether it may use the global generators, in the thread that reads it.
    """

    length: int | None
    is_endless: bool
    draws_in_caller: bool

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        """It is called once for each number, from 0 on."""

    def why_not_reproducible(self) -> str | None: ...

    def shuffles(self) -> bool: ...

    def for_keras(self, batches: Batches, most: int) -> Any:
        """A source of the same kind, which has up to `most` of the batches in each epoch."""


def stream_of(source: Any) -> Stream | None:
    """A framework that is not imported has made no source."""
    if "tensorflow" in sys.modules:
        from talweg.backend.streams.tensorflow import DatasetStream, is_dataset

        if is_dataset(source):
            return DatasetStream(source)
    if "torch" in sys.modules:
        from talweg.backend.streams.torch import LoaderStream, is_loader

        if is_loader(source):
            return LoaderStream(source)
    return None
