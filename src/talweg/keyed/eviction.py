"""Which keys lose their rows."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from talweg._core import checks
from talweg._core.memory import Array
from talweg.keyed.directory import Directory


@dataclass(frozen=True)
class Eviction:
    """`KeyedEmbedding.evict` describes these."""

    idle_steps: int | None
    min_count: int | None
    keep_free: float | None
    order: str

    @classmethod
    def checked(cls, idle_steps: Any, min_count: Any, keep_free: Any, order: Any) -> Self:
        if idle_steps is None and min_count is None and keep_free is None:
            raise ValueError("Say which keys to evict by `idle_steps`, `min_count` or `keep_free`.")
        if checks.choice("order", order, ["idle", "count"]) != "idle" and keep_free is None:
            checks.reject("order", order, "left out without `keep_free`, whose order it is")
        return cls(
            None if idle_steps is None else checks.integer("idle_steps", idle_steps),
            None if min_count is None else checks.integer("min_count", min_count, 1),
            None if keep_free is None else checks.fraction("keep_free", keep_free),
            order,
        )

    def rows_in(self, directory: Directory) -> Array:
        rows, counts, idle = directory.residents()
        leaves = counts < (self.min_count or 0)
        if self.idle_steps is not None:
            leaves |= idle >= self.idle_steps
        most = directory.capacity - math.ceil(round(directory.capacity * (self.keep_free or 0), 6))
        if len(rows) - np.count_nonzero(leaves) > most:
            first, second = (-idle, counts) if self.order == "idle" else (counts, -idle)
            worth = first.astype("int64") * 2**32 + second
            worth[leaves] = np.iinfo("int64").min
            leaves = _lowest(worth, len(rows) - most)
        return np.asarray(rows[leaves])


def _lowest(worth: Array, count: int) -> Array:
    """Flags for so many. Ties are taken evenly, so that the room is not all in a few buckets."""
    limit = np.partition(worth, count - 1)[count - 1]
    is_low, tied = worth < limit, np.flatnonzero(worth == limit)
    missing = count - np.count_nonzero(is_low)
    is_low[tied[np.arange(missing) * len(tied) // missing]] = True
    return np.asarray(is_low)
