"""Writing HDF5 as one plain stream.

HDF5 itself needs to seek, which a zip member cannot; it crashes the process if the disk fills; and
a fork inherits its lock. So it only lays the file out in memory, with gaps for the bulk.
"""

import io
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import h5py
import ml_dtypes
import numpy as np

from talweg.store.formats.pieces import AnyArray, bytes_of, pieces_of
from talweg.store.progress import Job

_PAGE = 2**12
_SMALLEST_GAP = 2**16  # bytes
_WITH_CHECKSUMS = ("v108", "v108")  # the oldest format whose own structures have some

# With an older h5py, a process forked while a thread is within HDF5 hangs once it uses HDF5.
_in_hdf5 = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_in_hdf5.acquire, after_in_parent=_in_hdf5.release, after_in_child=_in_hdf5.release
    )


class Layout:
    def __init__(self, file: Any) -> None:
        self.file = file
        self.gaps: dict[int, AnyArray] = {}

    def put(self, key: str, array: AnyArray) -> None:
        if array.nbytes < _SMALLEST_GAP or array.dtype.hasobject:
            dataset = self.file.create_dataset(key, data=np.asarray(array))
        else:
            dataset = self.file.create_dataset(key, array.shape, array.dtype)
            first = np.zeros((1,) * array.ndim, array.dtype)
            dataset[(slice(1),) * array.ndim] = first  # the first write allocates all of it
            self.gaps[int(dataset.id.get_offset())] = array
        if array.dtype == ml_dtypes.bfloat16:
            dataset.attrs["dtype"] = "bfloat16"

    def name_layers(self, names: Mapping[str, str]) -> None:
        for group, name in names.items():
            self.file.create_group(group).attrs["name"] = name


@contextmanager
def laying_out(target: IO[bytes]) -> Iterator[Layout]:
    """The file is written to `target` when the block ends."""
    memory = _SparseFile()
    with _in_hdf5, h5py.File(memory, "w", libver=_WITH_CHECKSUMS) as file:
        yield (layout := Layout(file))
    memory.seek(0)
    job = Job("Writing a checkpoint", sum(array.nbytes for array in layout.gaps.values()))
    for offset, array in sorted(layout.gaps.items()):
        target.write(memory.read(offset - memory.tell()))
        for _, piece in pieces_of(array):
            target.write(bytes_of(piece).data)
            job.advance(piece.nbytes)
        memory.seek(offset + array.nbytes)
    target.write(memory.read(memory.size - memory.tell()))


class _SparseFile(io.RawIOBase):
    """Only the pages that are used take memory."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))
        self._position = self.size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = (0, self._position, self.size)[whence] + offset
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _paired(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Each part of the buffer, with the part of a page that it lies at."""
        rest = memoryview(buffer).cast("B")
        while rest:
            page, start = divmod(self._position, _PAGE)
            own = memoryview(self._pages[page])[start : start + len(rest)]
            yield rest[: len(own)], own
            rest, self._position = rest[len(own) :], self._position + len(own)

    def write(self, buffer: Any, /) -> int:
        for theirs, own in self._paired(buffer):
            own[:] = theirs
        self.size = max(self.size, self._position)
        return memoryview(buffer).nbytes

    def readinto(self, buffer: Any, /) -> int:
        for theirs, own in self._paired(buffer):
            theirs[:] = own
        return memoryview(buffer).nbytes
