"""A file with only the rows and arrays that differ from those of another checkpoint."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from talweg.store.formats import hdf5, keras_file
from talweg.store.formats.contents import (
    Array,
    Contents,
    LazyArrays,
    Manifest,
    json_array,
    merged_weight,
)
from talweg.store.formats.hashing import digest_of
from talweg.store.formats.layout import laying_out
from talweg.store.formats.pieces import AnyArray, Pieces, part_of
from talweg.store.threads import side_by_side

WHOLE, ROWS, IDS = "whole/", "rows/", "ids/"
_MOST_IDS_IN_MEMORY = 2**22  # bytes


@dataclass(frozen=True)
class Delta:
    """
    Attributes:
        datasets: A changed array's key behind `WHOLE`, or behind both `ROWS` and `IDS`.
        listing: The checkpoint's `keys` and `layer_names`, and how to compute `merged` arrays.
    """

    datasets: dict[str, AnyArray]
    listing: dict[str, Any]
    manifest: Manifest

    def detached(self) -> Self:
        """With memory of its own, where it had borrowed that of variables."""
        copies = side_by_side(partial(_copy, array) for array in self.datasets.values())
        return replace(self, datasets=dict(zip(self.datasets, copies, strict=True)))

    def write(self, path: Path) -> None:
        datasets = self.datasets | {"listing": json_array(self.listing)}
        with path.open("wb") as file, laying_out(file) as layout:
            for key, array in datasets.items():
                if isinstance(array, np.ndarray) and _is_one_number(array):
                    layout.file.create_dataset(key, array.shape, array.dtype, fillvalue=array[0])
                else:
                    layout.put(key, array)
            hdf5.finish(layout, {key: digest_of(x) for key, x in datasets.items()}, self.manifest)


def _copy(array: AnyArray) -> AnyArray:
    return np.asarray(array) if isinstance(array, Pieces) else array.copy()


def _is_one_number(array: Array) -> bool:
    """As the row clocks of a lazy average often are. HDF5 stores that in no space."""
    is_plain = array.ndim == 1 and array.dtype.kind in "if" and len(array) > 1
    return is_plain and array[0] != 0 and bool((array == array[0]).all())


def listing_of(contents: Contents) -> dict[str, Any]:
    merged = contents.details.get("merged", {})
    return {"keys": list(contents.arrays), "layer_names": contents.layer_names, "merged": merged}


class OpenDelta(NamedTuple):
    file: Any
    keys: set[str]


class Chain:
    """A base and the deltas on it, open for reading until it is closed.

    Raises:
        ValueError: If a file is not what it should be.
    """

    def __init__(self, paths: Sequence[Path], thoroughly: bool = False) -> None:
        with ExitStack() as open_files:
            try:
                base = keras_file.read(paths[0], open_files, thoroughly)
                self.deltas: list[OpenDelta] = []
                for path in paths[1:]:
                    file = open_files.enter_context(hdf5.opened(path))
                    keys, _ = hdf5.datasets_and_groups(file)
                    self.deltas.append(OpenDelta(file, set(keys)))
                    if hdf5.DIGESTS not in keys:
                        raise ValueError("a delta has lost its checksums")
                    if thoroughly:
                        hdf5.check_digests(file)
                self.contents = _newest(base, self.deltas) if self.deltas else base
            except MemoryError:
                raise
            except Exception as error:  # zip, HDF5, zlib and JSON each have their own
                raise ValueError(f"it cannot be read ({error})") from error
            self.close = open_files.pop_all().close


def _newest(base: Contents, deltas: list[OpenDelta]) -> Contents:
    listing = json.loads(hdf5.get(deltas[-1].file, "listing").tobytes())
    stored = LazyArrays(listing["keys"], partial(_read, base, deltas))

    def read(key: str) -> AnyArray:
        recipe = listing["merged"].get(key)
        return merged_weight(stored.lazily, recipe) if recipe else stored.lazily(key)

    manifest = hdf5.decoded(deltas[-1].file.attrs["talweg"])
    return Contents(LazyArrays(listing["keys"], read), listing["layer_names"], manifest)


def _read(base: Contents, deltas: list[OpenDelta], key: str) -> AnyArray:
    wholes = [place for place, delta in enumerate(deltas) if WHOLE + key in delta.keys]
    array = hdf5.lazily(deltas[wholes[-1]].file, WHOLE + key) if wholes else base.lazily(key)
    for file, keys in deltas[wholes[-1] + 1 if wholes else 0 :]:
        if IDS + key in keys:
            array = _with_rows(array, file[IDS + key], hdf5.lazily(file, ROWS + key))
    return array


def _with_rows(array: AnyArray, ids: Any, rows: AnyArray) -> AnyArray:
    """`ids` is a dataset of rising numbers. A long one is searched in the file."""
    if not isinstance(array, Pieces):
        array[ids[...]] = rows
        return array
    beneath, ids = array.fill, ids if ids.nbytes > _MOST_IDS_IN_MEMORY else ids[...]

    def fill(target: Array, start: int) -> None:
        beneath(target, start)
        first, end = (bisect_left(ids, row) for row in (start, start + len(target)))
        if first < end:
            target[ids[first:end].astype("int64") - start] = part_of(rows, slice(first, end))

    return replace(array, fill=fill)
