"""Arrays and manifests in HDF5, as Keras and talweg 0.1 store them."""

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from talweg.store.formats.contents import OWN, Array, Manifest, json_array
from talweg.store.formats.hashing import digest_of, row_hashes

DIGESTS = f"{OWN}digests"


def encoded(manifest: Manifest) -> bytes:
    return base64.b64encode(zlib.compress(json.dumps(manifest).encode()))


def decoded(text: bytes | str) -> Manifest:
    return dict(json.loads(zlib.decompress(base64.b64decode(text))))


def put(file: Any, key: str, array: Array) -> None:
    _note_dtype(file.create_dataset(key, data=array), array)


def reserve(file: Any, key: str, array: Array) -> int:
    """Make room for an array, and return where in the file its bytes belong."""
    dataset = file.create_dataset(key, array.shape, array.dtype)
    _note_dtype(dataset, array)
    first = (slice(1),) * array.ndim
    dataset[first] = array[first]  # the first write allocates all of it
    return int(dataset.id.get_offset())


def _note_dtype(dataset: Any, array: Array) -> None:
    if array.dtype == ml_dtypes.bfloat16:
        dataset.attrs["dtype"] = "bfloat16"


def get(file: Any, key: str) -> Array:
    dataset = file[key]
    array = np.asarray(dataset[...])
    is_bfloat16 = array.dtype.kind == "V" and dataset.attrs.get("dtype") == "bfloat16"
    return array.view(ml_dtypes.bfloat16) if is_bfloat16 else array


def put_digests(file: Any, hashes: Iterable[tuple[str, Array]]) -> None:
    """HDF5 has no checksums of its own for plain datasets, and the index with them may be lost."""
    put(file, DIGESTS, json_array({key: digest_of(own) for key, own in hashes}))


def check_digests(file: Any) -> None:
    digests = json.loads(get(file, DIGESTS).tobytes()) if DIGESTS in file else {}
    for key, digest in digests.items():
        array = get(file, key)
        if not array.dtype.hasobject and digest_of(row_hashes(array)) != digest:
            raise ValueError(f"the checksum of {key!r} differs")
