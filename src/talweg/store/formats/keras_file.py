"""`.keras` and `.weights.h5` files, written and read without a model."""

import io
import struct
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py

from talweg.store.formats import hdf5
from talweg.store.formats.contents import (
    MEMBERS,
    Array,
    Contents,
    LazyArrays,
    Manifest,
    bytes_array,
)
from talweg.store.formats.layout import Layout, laying_out

WEIGHTS_MEMBER = "model.weights.h5"
_LONGEST_COMMENT = 2**16 - 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends with two further lengths


def write(contents: Contents, path: Path) -> None:
    manifest = hdf5.encoded(contents.manifest)
    if path.suffix != ".keras":
        with path.open("wb") as file, laying_out(file) as layout:
            _put(layout, contents, list(contents.arrays))
            hdf5.finish(layout, contents.digests(), contents.manifest)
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
        weights = archive.open(WEIGHTS_MEMBER, "w", force_zip64=True)
        with weights, laying_out(weights) as layout:
            _put(layout, contents, [key for key in contents.arrays if key not in members])
        # Not as a member: Keras would take that for an asset, and unpack the whole file to load it.
        archive.comment = manifest


def _put(layout: Layout, contents: Contents, keys: list[str]) -> None:
    layout.name_layers(contents.layer_names)
    for key in keys:
        layout.put(key, contents.lazily(key))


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
        file = open_files.enter_context(hdf5.opened(path))
        manifest = file.attrs["talweg"]
    datasets, groups = hdf5.datasets_and_groups(file)
    keys = [*members, *(key for key in datasets if key != hdf5.DIGESTS)]
    names = {key: file[key].attrs.get("name") for key in groups}
    layer_names = {key: str(name) for key, name in names.items() if name is not None}
    if thoroughly:
        hdf5.check_digests(file)
    arrays = LazyArrays(keys, lambda k: members[k] if k in members else hdf5.lazily(file, k))
    return Contents(arrays, layer_names, hdf5.decoded(manifest))


def manifest_of(path: Path) -> Manifest:
    """Of a delta too. It checks nothing."""
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return hdf5.decoded(archive.comment)
    with hdf5.opened(path) as file:
        return hdf5.decoded(file.attrs["talweg"])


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
