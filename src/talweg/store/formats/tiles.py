"""Arrays that are sharded over workers. Each files its own tiles, in a part of the checkpoint."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from talweg.store.formats.contents import OWN, Contents, LazyArrays, json_array
from talweg.store.formats.pieces import AnyArray, Array, Pieces, part_of

LISTING = f"{OWN}tiles"


class Tile(NamedTuple):
    """`start` has its first index on each axis. Only its own worker has `values`."""

    worker: int
    start: tuple[int, ...]
    shape: tuple[int, ...]
    values: Array | None = None


@dataclass(frozen=True)
class Sharded:
    """An array that is about to be saved. Its tiles cover it once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tiles: list[Tile]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise NotImplementedError(
            f"This needs the whole of an array of shape {self.shape} that is sharded over several "
            "processes. Load the checkpoint in one process, and do it there."
        )


class Joined(Pieces):
    """An array in several parts, of which only those with the wanted rows are read."""


def _key_of(key: str, start: tuple[int, ...]) -> str:
    return f"{key}/from_{'_'.join(map(str, start))}"


def separated(contents: Contents) -> Contents:
    """With this worker's tiles as its `part`, and a listing of all in their place."""
    arrays: dict[str, Any] = dict(contents.arrays)
    sharded = {key: arrays.pop(key) for key, x in list(arrays.items()) if isinstance(x, Sharded)}
    if not sharded:
        return contents
    listing = {
        key: {"shape": x.shape, "dtype": x.dtype.name, "tiles": [tile[:3] for tile in x.tiles]}
        for key, x in sharded.items()
    }
    own = {
        _key_of(key, tile.start): tile.values
        for key, x in sharded.items()
        for tile in x.tiles
        if tile.values is not None
    }
    arrays[LISTING] = json_array(listing)
    return replace(contents, arrays=arrays, part=Contents(own, {}, contents.manifest))


def _listing_in(contents: Contents) -> dict[str, Any]:
    return json.loads(contents.arrays[LISTING].tobytes()) if LISTING in contents.arrays else {}


def parts_needed_by(contents: Contents) -> set[int]:
    return {tile[0] for entry in _listing_in(contents).values() for tile in entry["tiles"]}


def joined(contents: Contents, part: Callable[[int], Contents]) -> Contents:
    """As one process would have saved them. `part` is called only for rows that are read."""
    if not (listing := _listing_in(contents)):
        return contents

    def read(key: str) -> AnyArray:
        if (entry := listing.get(key)) is None:
            return contents.lazily(key)
        dtype = np.dtype(getattr(ml_dtypes, entry["dtype"], entry["dtype"]))
        tiles = [
            Tile(worker, tuple(start), tuple(shape)) for worker, start, shape in entry["tiles"]
        ]
        stored: dict[Tile, AnyArray] = {}

        def values_of(tile: Tile) -> AnyArray:
            if tile not in stored:
                stored[tile] = part(tile.worker).lazily(_key_of(key, tile.start))
            return stored[tile]

        return Joined(tuple(entry["shape"]), dtype, partial(_fill, tiles, values_of))

    keys = [*(key for key in contents.arrays if key != LISTING), *listing]
    return Contents(LazyArrays(keys, read), contents.layer_names, contents.manifest)


def _fill(
    tiles: list[Tile], values_of: Callable[[Tile], AnyArray], target: Array, start: int
) -> None:
    for tile in tiles:
        top = tile.start[0]
        first, end = max(start, top), min(start + len(target), top + tile.shape[0])
        if first >= end or not math.prod(tile.shape):
            continue
        others = (slice(at, at + n) for at, n in zip(tile.start[1:], tile.shape[1:], strict=True))
        room, values = target[(slice(first - start, end - start), *others)], values_of(tile)
        if isinstance(values, Pieces) and room.flags.c_contiguous:
            values.fill(room, first - top)
        else:
            room[...] = part_of(values, slice(first - top, end - top))
