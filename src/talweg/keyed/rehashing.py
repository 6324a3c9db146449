"""Placing a directory's keys in one of another capacity."""

import numpy as np

from talweg._core.memory import Array
from talweg.kernels.places import BUCKET, COUNT, HIGH, SEEN
from talweg.keyed.buckets import buckets_of
from talweg.keyed.directory import idle_steps_of


def rehashed(old: Array, steps: int, capacity: int) -> tuple[Array, Array]:
    """The old and the new rows of the keys that find room. The old rows rise.

    Strangers are forgotten. The keys that were seen last come first, in case not all find room.
    """
    rows = np.flatnonzero(old[:, COUNT] > 0)
    rows = rows[np.argsort(idle_steps_of(old[rows, SEEN], steps), kind="stable")]
    room = np.minimum(capacity - np.arange(0, capacity, BUCKET), BUCKET)
    targets = np.full(len(old), -1)
    # So few at a time that most choose between their buckets by loads that are up to date.
    for start in range(0, len(rows), len(room)):
        waiting = rows[start : start + len(room)]
        while len(waiting):
            first, second = map(np.asarray, buckets_of(old[waiting, : HIGH + 1], len(room)))
            chosen = np.where(room[second] > room[first], second, first)
            waiting, chosen = waiting[room[chosen] > 0], chosen[room[chosen] > 0]
            buckets, winners = np.unique(chosen, return_index=True)
            room[buckets] -= 1
            targets[waiting[winners]] = buckets * BUCKET + room[buckets]
            waiting = np.delete(waiting, winners)
    moved = np.flatnonzero(targets >= 0)
    return moved, targets[moved]
