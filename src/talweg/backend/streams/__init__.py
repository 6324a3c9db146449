"""The kinds of data that a framework or library has of its own, which Keras takes anywhere."""

import sys
from types import GeneratorType
from typing import Any

from talweg.backend.streams.generator import GeneratorStream
from talweg.backend.streams.stream import Stream


def stream_of(source: Any) -> Stream | None:
    """A library that is not imported has made no source."""
    if "tensorflow" in sys.modules:
        from talweg.backend.streams.tensorflow import DatasetStream, is_dataset

        if is_dataset(source):
            return DatasetStream(source)
    if "torch" in sys.modules:
        from talweg.backend.streams.torch import LoaderStream, is_loader

        if is_loader(source):
            return LoaderStream(source)
    if "grain" in sys.modules:
        from talweg.backend.streams.grain import GrainStream, is_of_grain

        if is_of_grain(source):
            return GrainStream(source)
    return GeneratorStream(source) if isinstance(source, GeneratorType) else None
