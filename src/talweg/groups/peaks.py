"""The highest value of a schedule, of which only the values are known."""

import math
from collections.abc import Callable
from functools import cache

LONGEST_RUN = 2**24  # float32 counts no further


def peak_of(rate_at: Callable[[int], float]) -> float:
    """Try steps at rising intervals, and close in on the best. Exact for one rise and fall."""

    @cache
    def height(step: int) -> float:
        try:
            rate = rate_at(step)
        except Exception:  # a user's schedule need not know the steps beyond its run
            return 0.0
        return rate if math.isfinite(rate) else 0.0

    steps = sorted({0, *(round(LONGEST_RUN / 2 ** (n / 2)) for n in range(49))})
    while True:
        best = max(steps, key=height)
        low, *_, high = steps[max(steps.index(best) - 1, 0) : steps.index(best) + 2]
        if best - low <= 1 and high - best <= 1:
            return height(best)
        steps = sorted({low, (low + best) // 2, best, (best + high) // 2, high})
