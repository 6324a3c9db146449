"""What a chain of checkpoints holds, by hashes, and which of its links the next should rest on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from talweg.store.formats import hdf5
from talweg.store.formats.contents import Array, Contents
from talweg.store.formats.delta_file import IDS, ROWS, WHOLE, Chain, Delta, listing_of
from talweg.store.formats.hashing import digest_of_hashes, hash_count, hashes_in_pieces
from talweg.store.formats.kept_hashes import KeptHashes
from talweg.store.formats.pieces import AnyArray, rows_at, spans_of

MOST_DELTAS = 16
MOST_BYTES = 0.75
"""Of a chain's deltas together, as a share of the whole. This bounds the time of a restore."""

_TOLERANCE = 1.1  # a delta may be this much larger than the smallest, to shorten its chain
_ID_SIZE = 4


class Link(NamedTuple):
    """A file, what shows that it has been overwritten, and its bytes."""

    file: str
    stamp: object
    size: int


class Track(NamedTuple):
    """One array as it was last saved. `changed_in` is the place of the link with each row."""

    form: tuple[Any, ...]
    hashes: KeptHashes
    changed_in: Array

    def changed_after(self, place: int) -> Iterator[tuple[int, Array]]:
        """Flags for the rows, in pieces, each with its first row."""
        return ((span.start, self.changed_in[span] > place) for span in spans_of(self.changed_in))

    def count_changed_after(self, place: int) -> int:
        return sum(int(np.count_nonzero(flags)) for _, flags in self.changed_after(place))


def _form(array: AnyArray) -> tuple[Any, ...]:
    return array.shape, array.dtype


def _hashes_of(array: AnyArray) -> KeptHashes:
    kept = KeptHashes(hash_count(array))
    for span, hashes in hashes_in_pieces(array):
        kept.replace(span.start or 0, hashes)
    return kept


@dataclass(frozen=True)
class Baseline:
    """Without links, the next save is a base."""

    links: Sequence[Link]
    tracks: dict[str, Track]

    @classmethod
    def of_chain(cls, chain: Chain, links: Sequence[Link]) -> Self:
        tracks = {}
        for key in chain.contents.essential_keys():
            array = chain.contents.lazily(key)
            hashes = _hashes_of(array)
            changed_in = np.zeros(len(hashes), "uint8")
            for place, (file, keys) in enumerate(chain.deltas, start=1):
                if WHOLE + key in keys:
                    changed_in[:] = place
                elif IDS + key in keys:
                    changed_in[hdf5.get(file, IDS + key)] = place
            tracks[key] = Track(_form(array), hashes, changed_in)
        return cls(links, tracks)

    def plan(self, contents: Contents, usable: int) -> tuple[Self, Delta | None]:
        """Compare, given how many of the first links are still there. This baseline is used up.

        Returns:
            The next baseline, but for its new link; and what to write, or None for a new base.
        """
        tracks = {key: self._compared(key, contents) for key in contents.essential_keys()}
        whole = sum(contents.arrays[key].nbytes for key in tracks)
        costs = sum(self._costs(contents.arrays[key], track) for key, track in tracks.items())
        kept = _links_to_keep(self.links[:usable], np.asarray(costs).tolist(), whole)
        for track in tracks.values():
            np.minimum(track.changed_in, kept, out=track.changed_in)
        following = type(self)(self.links[:kept], tracks)
        return following, _delta(contents, tracks, kept) if kept else None

    def _compared(self, key: str, contents: Contents) -> Track:
        array, track = contents.arrays[key], self.tracks.get(key)
        if track is None or track.form != _form(array):
            changed_in = np.full(hash_count(array), len(self.links), "uint8")
            return Track(_form(array), _hashes_of(array), changed_in)
        for span, hashes in hashes_in_pieces(array):
            track.changed_in[span][track.hashes.replace(span.start or 0, hashes)] = len(self.links)
        return track

    def digests(self) -> dict[str, str]:
        """`Contents.digests` of what was last compared, without another pass."""
        return {key: digest_of_hashes(track.hashes.pieces()) for key, track in self.tracks.items()}

    def _costs(self, array: Array, track: Track) -> Array:
        """For each link, the bytes that a delta on it needs for this array."""
        counts = [track.count_changed_after(place) for place in range(len(self.links))]
        row_size = array.nbytes // len(track.hashes) + _ID_SIZE
        return np.array([min(count * row_size, array.nbytes) for count in counts], "int64")


def _links_to_keep(links: Sequence[Link], costs: list[int], whole: int) -> int:
    """The choice whose extra bytes are the fewest for each small save that it makes room for."""
    smallest, budget = max(min(costs, default=whole), 1), MOST_BYTES * whole

    def price(cost: float, deltas: int, used: float) -> float:
        room = min(MOST_DELTAS - deltas, (budget - used) // smallest)
        return max(cost - _TOLERANCE * smallest, 0) / (room + 1) if room >= 0 else np.inf

    prices = [price(whole, 0, 0)]
    for kept in range(1, len(links) + 1):
        used = sum(link.size for link in links[1:kept]) + costs[kept - 1]
        prices.append(price(costs[kept - 1], kept, used))
    return prices.index(min(prices))


def _delta(contents: Contents, tracks: dict[str, Track], place: int) -> Delta:
    """It borrows the memory of the contents."""

    def changes_of(key: str) -> dict[str, AnyArray]:
        array, track = contents.arrays[key], tracks[key]
        if not (count := track.count_changed_after(place - 1)):
            return {}
        if count * (array.nbytes // len(track.hashes) + _ID_SIZE) >= array.nbytes:
            return {WHOLE + key: array}
        pieces = [np.flatnonzero(flags) + start for start, flags in track.changed_after(place - 1)]
        ids = np.concatenate(pieces).astype(np.min_scalar_type(len(array)))
        return {ROWS + key: rows_at(array, ids), IDS + key: ids}

    datasets = {name: array for key in tracks for name, array in changes_of(key).items()}
    return Delta(datasets, listing_of(contents), contents.manifest)
