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


def items_of(file: Any) -> dict[str, Any]:
    """Its groups and datasets. One that would have other files read is refused."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    items = {key: file[key] for key, link in links.items() if isinstance(link, h5py.HardLink)}
    for key in links:
        item = items.get(key)
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise ValueError(f"{key!r} is a link, or is stored in another file")
    return items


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
