"""`.keras` and `.weights.h5` files, written and read without a model."""

import io
import shutil
import struct
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from talweg.store.formats import hdf5
from talweg.store.formats.contents import MEMBERS, Array, Contents, LazyArrays, bytes_array

WEIGHTS_MEMBER = "model.weights.h5"
_SMALLEST_GAP = 2**18  # bytes
_LONGEST_COMMENT = 2**16 - 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends with two further lengths


def write(contents: Contents, path: Path) -> None:
    manifest = hdf5.encoded(contents.manifest)
    if path.suffix != ".keras":
        with h5py.File(path, "w") as file:
            _name_layers(file, contents)
            for key, array in contents.arrays.items():
                hdf5.put(file, key, array)
            hdf5.put_digests(file, contents.hashes.items())
            file.attrs["talweg"] = manifest.decode()
        return
    if len(manifest) > _LONGEST_COMMENT:
        raise ValueError(
            f"The model's {len(contents.manifest['seeds'])} seed generators do not fit a `.keras` "
            'checkpoint. Use `save_format="weights"`.'
        )
    members = [key for key in contents.arrays if key.startswith(MEMBERS)]
    with zipfile.ZipFile(path, "w") as archive:
        for key in members:
            archive.writestr(key.removeprefix(MEMBERS), contents.arrays[key].tobytes())
        with archive.open(WEIGHTS_MEMBER, "w", force_zip64=True) as member:
            _stream(contents, [key for key in contents.arrays if key not in members], member)
        # Not as a member: Keras would take that for an asset, and unpack the whole file to load it.
        archive.comment = manifest


def _name_layers(file: Any, contents: Contents) -> None:
    for group, name in contents.layer_names.items():
        file.create_group(group).attrs["name"] = name


def _stream(contents: Contents, keys: list[str], target: IO[bytes]) -> None:
    """HDF5 needs to seek, and a member cannot. So it is laid out first, with gaps for the bulk."""
    with tempfile.TemporaryFile() as layout:
        with h5py.File(layout, "w") as file:
            _name_layers(file, contents)
            gaps = {}
            for key in keys:
                array = contents.arrays[key]
                if array.nbytes < _SMALLEST_GAP or array.dtype.hasobject:
                    hdf5.put(file, key, array)
                else:
                    gaps[hdf5.reserve(file, key, array)] = key
        layout.seek(0)
        for offset, key in sorted(gaps.items()):
            target.write(layout.read(offset - layout.tell()))
            bulk = np.ascontiguousarray(contents.arrays[key]).reshape(-1).view("uint8")
            target.write(bulk.data)
            layout.seek(offset + len(bulk))
        shutil.copyfileobj(layout, target)


def read(path: Path, open_files: ExitStack, thoroughly: bool = False) -> Contents:
    """`thoroughly` checks the file against its own checksums first."""
    members: dict[str, Array] = {}
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            if thoroughly and (damaged := archive.testzip()):
                raise ValueError(f"the checksum of {damaged!r} differs")
            for name in archive.namelist():
                if name != WEIGHTS_MEMBER:
                    members[MEMBERS + name] = bytes_array(archive.read(name))
            manifest, weights = archive.comment, archive.getinfo(WEIGHTS_MEMBER)
        window = open_files.enter_context(_StoredMember(path, weights))
        file = open_files.enter_context(h5py.File(window, "r"))
    else:
        file = open_files.enter_context(h5py.File(path, "r"))
        manifest = file.attrs["talweg"]
        if thoroughly:
            hdf5.check_digests(file)
    keys, layer_names = list(members), {}

    def note(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and key != hdf5.DIGESTS:
            keys.append(key)
        elif "name" in item.attrs:
            layer_names[key] = str(item.attrs["name"])

    file.visititems(note)
    arrays = LazyArrays(keys, lambda key: members[key] if key in members else hdf5.get(file, key))
    return Contents(arrays, layer_names, hdf5.decoded(manifest))


class _StoredMember(io.FileIO):
    """An uncompressed member, read in place. Seeking in `ZipFile.open` reads all between."""

    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        super().__init__(path)
        super().seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(super().read(_LOCAL_HEADER.size))
        self._start, self._size = super().tell() + sum(lengths), member.file_size
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return int(super().seek(self._start + origin + offset) - self._start)

    def tell(self) -> int:
        return int(super().tell() - self._start)

    def readinto(self, buffer: Any, /) -> int:
        """One call of the system's reads at most 2 GB."""
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and (count := super().readinto(view[done:])):
            done += count
        return done
