"""Arrays and manifests in HDF5, as Keras and talweg 0.1 store them."""

import base64
import json
import zlib
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from talweg.store.formats.contents import OWN, Array, Manifest, json_array
from talweg.store.formats.hashing import digest_of
from talweg.store.formats.layout import Layout
from talweg.store.formats.pieces import AnyArray, Pieces
from talweg.store.progress import Job

DIGESTS = f"{OWN}digests"
_SMALLEST_IN_PIECES = 2**18  # bytes


def encoded(manifest: Manifest) -> bytes:
    return base64.b64encode(zlib.compress(json.dumps(manifest).encode()))


def decoded(text: bytes | str) -> Manifest:
    return dict(json.loads(zlib.decompress(base64.b64decode(text))))


def opened(file: Any) -> Any:
    """Without HDF5's own lock, which a process that forks meanwhile would keep."""
    return h5py.File(file, "r", locking=False)


def datasets_and_groups(file: Any) -> tuple[list[str], list[str]]:
    """Their keys. A file that would have other files read is refused.

    This is h5py's low-level interface, as the other one takes longer over a small delta's names
    than over its rows.
    """
    kinds: dict[bytes, int] = {}
    file.id.links.visit(lambda name, link: kinds.__setitem__(name, link.type), info=True)
    datasets, groups = list[str](), list[str]()
    for name, kind in kinds.items():
        item = h5py.h5o.open(file.id, name) if kind == h5py.h5l.TYPE_HARD else None
        is_dataset = isinstance(item, h5py.h5d.DatasetID)
        if item is None or (is_dataset and _is_stored_elsewhere(item.get_create_plist())):
            raise ValueError(f"{name.decode()!r} is a link, or is stored in another file")
        (datasets if is_dataset else groups).append(name.decode())
    return datasets, groups


def _is_stored_elsewhere(properties: Any) -> bool:
    return bool(properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL)


def lazily(file: Any, key: str) -> AnyArray:
    dataset = file[key]
    is_bfloat16 = dataset.dtype.kind == "V" and dataset.attrs.get("dtype") == "bfloat16"
    dtype = np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else dataset.dtype
    if dataset.nbytes < _SMALLEST_IN_PIECES or dtype.hasobject:
        array = np.asarray(dataset[...])
        return array.view(dtype) if is_bfloat16 else array

    job = Job(f"Reading {key}", dataset.nbytes)

    def fill(target: Array, start: int) -> None:
        dataset.read_direct(target.view(dataset.dtype), np.s_[start : start + len(target)])
        job.advance(target.nbytes)

    return Pieces(dataset.shape, dtype, fill)


def get(file: Any, key: str) -> Array:
    return np.asarray(lazily(file, key))


def finish(layout: Layout, digests: dict[str, str], manifest: Manifest) -> None:
    """HDF5 has no checksums of its own for plain datasets, and the index with them may be lost."""
    layout.put(DIGESTS, json_array(digests))
    layout.file.attrs["talweg"] = np.bytes_(encoded(manifest))  # a `str` would get no checksum


def check_digests(file: Any) -> None:
    digests = json.loads(get(file, DIGESTS).tobytes()) if DIGESTS in file else {}
    for key, digest in digests.items():
        array = lazily(file, key)
        if not array.dtype.hasobject and digest_of(array) != digest:
            raise ValueError(f"the checksum of {key!r} differs")
