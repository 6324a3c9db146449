"""Arrays that are read a few rows at a time, so that a table is never in memory twice."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

PIECE_SIZE = 2**24  # bytes


@dataclass(frozen=True)
class Pieces:
    """Whoever takes it for an array gets all of it.

    Attributes:
        fill: Given room for some rows, and the place of the first, it writes them there.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[Array, int], None]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        whole = np.empty(self.shape, self.dtype)
        for span in spans_of(self):
            self.fill(whole[span], span.start)
        return np.asarray(whole, dtype)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]


AnyArray: TypeAlias = Array | Pieces


def spans_of(array: AnyArray) -> list[slice]:
    step = max(PIECE_SIZE * len(array) // max(array.nbytes, 1), 1)
    return [slice(start, min(start + step, len(array))) for start in range(0, len(array), step)]


def pieces_of(array: AnyArray) -> Iterator[tuple[slice, Array]]:
    """Each with its place among the rows. It is contiguous, and holds until the next is taken."""
    if not isinstance(array, Pieces):
        rows = np.atleast_1d(array)
        yield from ((span, np.ascontiguousarray(rows[span])) for span in spans_of(rows))
        return
    spans = spans_of(array)
    room = np.empty((spans[0].stop, *array.shape[1:]), array.dtype)
    for span in spans:
        array.fill(piece := room[: span.stop - span.start], span.start)
        yield span, piece


def part_of(array: AnyArray, span: slice) -> Array:
    if not isinstance(array, Pieces):
        return array[span]
    array.fill(
        part := np.empty((span.stop - span.start, *array.shape[1:]), array.dtype), span.start
    )
    return part


def bytes_of(piece: Array) -> Array:
    return piece.reshape(-1).view("uint8")


def rows_at(array: Array, ids: Array) -> Pieces:
    def fill(target: Array, start: int) -> None:
        np.take(array, ids[start : start + len(target)], axis=0, out=target, mode="clip")

    return Pieces((len(ids), *array.shape[1:]), array.dtype, fill)


def kept_aside(like: Array, dtype: np.dtype[Any], rows: Callable[[Any], Array]) -> AnyArray:
    """Shaped `like` another, with each slice from `rows`. A large one goes to a temporary file."""
    if like.nbytes < PIECE_SIZE:
        return np.array(rows(...), dtype)
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the result)

    def fill(target: Array, start: int) -> None:
        file.seek(start * target.nbytes // len(target))
        file.readinto(bytes_of(target).data)

    weakref.finalize(result := Pieces(like.shape, dtype, fill), file.close)
    for span in spans_of(like):
        file.write(bytes_of(np.ascontiguousarray(rows(span), dtype)).data)
    return result
