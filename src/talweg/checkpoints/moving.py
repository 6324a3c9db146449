"""Carrying a table's rows over to one that has grown, or whose tokens have moved."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from talweg._core import memory
from talweg.backend import Variable, processes
from talweg.engine.state import rounding
from talweg.store.formats.contents import Array
from talweg.store.formats.pieces import AnyArray, Pieces, part_of, pieces_of, spans_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """Along `axis`, whose `lengths` are the old and the new one. The old places rise."""

    old_places: Array | slice
    new_places: Array | slice
    lengths: tuple[int, int]
    axis: int = 0

    @classmethod
    def of_growth(cls, old: int, new: int) -> Self:
        return cls(slice(old), slice(old), (old, new))

    def fits(self, old: Shape, new: Shape) -> bool:
        axis = self.axis
        if len(old) != len(new) or axis >= len(old) or (old[axis], new[axis]) != self.lengths:
            return False
        return old[:axis] + old[axis + 1 :] == new[:axis] + new[axis + 1 :]

    def write(self, rows: slice, old: Array, new: Array) -> None:
        """`old` are those `rows` of the old array."""
        if self.axis:
            source, target = old.swapaxes(0, self.axis), new[rows].swapaxes(0, self.axis)
            target[self.new_places] = source[self.old_places]
        elif isinstance(self.new_places, slice):
            new[rows] = old
        else:
            span = slice(*np.searchsorted(np.asarray(self.old_places), [rows.start, rows.stop]))
            new[self.new_places[span]] = old[np.asarray(self.old_places)[span] - rows.start]

    def onto(self, span: slice) -> "Move":
        """For the shard that has this span of the new places."""
        old, new = np.arange(self.lengths[0]), np.arange(self.lengths[1])
        old, new = old[self.old_places], new[self.new_places]
        is_own = (span.start <= new) & (new < span.stop)
        lengths = self.lengths[0], span.stop - span.start
        return Move(old[is_own], new[is_own] - span.start, lengths, self.axis)

    def count(self) -> int:
        return self.lengths[0] if isinstance(self.old_places, slice) else len(self.old_places)


class Source(NamedTuple):
    """The array that a weight comes from; without a `move`, whole."""

    key: str
    move: Move | None


def assign(variable: Variable, saved: AnyArray, move: Move | None) -> None:
    if variable.shape and processes.is_spread(variable):
        with memory.assigning_own_shards(variable) as shards:
            for start, shard in shards:
                _fill_shard(shard, start, saved, move)
        return
    if not (move or memory.is_worth_it(variable)):
        variable.assign(rounding.converted(np.asarray(saved), variable.dtype))
        return
    with memory.assigning(variable) as target:
        if not move and isinstance(saved, Pieces) and saved.dtype == target.dtype:
            for rows in spans_of(saved):
                saved.fill(target[rows], rows.start)
            return
        for rows, piece in pieces_of(saved):
            values = rounding.converted(piece, variable.dtype)
            (move or Move.of_growth(len(saved), len(saved))).write(rows, values, target)


def _fill_shard(shard: Array, start: Shape, saved: AnyArray, move: Move | None) -> None:
    """Only the shard's own rows are read, unless rows have moved."""
    own = [slice(at, at + length) for at, length in zip(start, shard.shape, strict=True)]
    if move and (move.axis or not isinstance(move.new_places, slice)):
        move, own[move.axis] = move.onto(own[move.axis]), slice(0, saved.shape[move.axis])
    else:
        move = Move.of_growth(len(saved), len(saved))
    for span in spans_of(saved):
        first, end = max(span.start, own[0].start), min(span.stop, own[0].stop)
        if first < end:
            values = part_of(saved, slice(first, end))[:, *own[1:]]
            rows = slice(first - own[0].start, end - own[0].start)
            move.write(rows, rounding.converted(values, shard.dtype.name), shard)
