"""The hashes of an array's rows, from one save to the next."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from talweg.store.formats.pieces import PIECE_SIZE, Array

MOST_IN_MEMORY = 2**22
_SIZE = 8


class KeptHashes:
    """They start at 0. Those of many rows lie in a temporary file."""

    def __init__(self, count: int) -> None:
        self._count, self._file = count, None
        self._held = np.zeros(count if count <= MOST_IN_MEMORY else 0, "uint64")
        if count > MOST_IN_MEMORY:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
            weakref.finalize(self, self._file.close)
            self._file.truncate(count * _SIZE)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> Any:
        return KeptHashes, (self._count,), list(self.pieces())

    def __setstate__(self, pieces: list[Array]) -> None:
        self.replace(0, np.concatenate(pieces))

    def _read(self, start: int, count: int) -> Array:
        if self._file is None:
            return self._held[start : start + count]
        self._file.seek(start * _SIZE)
        return np.frombuffer(self._file.read(count * _SIZE), "uint64")

    def replace(self, start: int, hashes: Array) -> Array:
        """Returns which of them have changed."""
        differs = np.asarray(hashes != self._read(start, len(hashes)))
        if self._file is None:
            self._held[start : start + len(hashes)] = hashes
        elif differs.any():
            self._file.seek(start * _SIZE)
            self._file.write(hashes.data)
        return differs

    def pieces(self) -> Iterator[Array]:
        step = PIECE_SIZE // _SIZE
        return (self._read(start, step) for start in range(0, self._count, step))
