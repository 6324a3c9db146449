"""From a vocabulary's old ids to its new ones."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np

from talweg.checkpoints.feeds import Feed
from talweg.checkpoints.lookups import Lookup
from talweg.checkpoints.moving import Move

Plan: TypeAlias = Move | str | None
"""How rows move; or why they cannot be loaded; or None if they stay where they are."""


def of_tokens(old: Sequence[Hashable], new: Sequence[Hashable]) -> Move:
    places = {token: place for place, token in enumerate(new)}
    found = np.array([places.get(token, -1) for token in old], "int64")
    kept = np.flatnonzero(found >= 0)
    return Move(kept, found[kept], (len(old), len(new)))


def of_lookups(old: Lookup, new: Lookup) -> Plan:
    if new.numbers_like(old):
        return None
    move = None if "hash" in (old.kind, new.kind) else of_tokens(old.rows, new.rows)
    return move if move and move.count() else new.change_since(old)


def along(move: Move, axis: int, lengths: tuple[int, int]) -> Move:
    """For an axis of other lengths, as a table may have spare rows."""
    old, new = np.asarray(move.old_places), np.asarray(move.new_places)
    within = (old < lengths[0]) & (new < lengths[1])
    return Move(old[within], new[within], lengths, axis)


def of_columns(parts: list[tuple[Feed, Feed, Plan]], lengths: tuple[int, int]) -> Plan:
    """Each part has a lookup's old and new columns. The columns between them keep their order."""
    if all(plan is None and old[2:] == new[2:] for old, new, plan in parts):
        return None
    targets, is_other = np.full(lengths[0], -1), [np.ones(length, "bool") for length in lengths]
    for old, new, plan in parts:
        if old.start + old.width > lengths[0]:
            return "its inputs are not laid out as they were"
        for flags, feed in zip(is_other, (old, new), strict=True):
            flags[feed.start : feed.start + feed.width] = False
        if not isinstance(plan, str):
            widths, same = (old.width, new.width), np.arange(old.width)
            move = along(plan or Move(same, same, widths), 0, widths)
            targets[old.start + np.asarray(move.old_places)] = new.start + np.asarray(
                move.new_places
            )
    if is_other[0].sum() != is_other[1].sum():
        return "its inputs are not laid out as they were"
    targets[is_other[0]] = np.flatnonzero(is_other[1])
    kept = np.flatnonzero(targets >= 0)
    return Move(kept, targets[kept], lengths)
