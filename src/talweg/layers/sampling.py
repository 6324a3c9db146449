"""Drawing ids by their frequency, in integers, as float32 cannot tell millions of chances apart."""

from typing import Any

import numpy as np

from talweg._core import checks

TICKETS = 2**30
"""A power of two, which every back end draws from without bias."""


def checked_frequencies(given: Any, rows: int, first_id: int) -> np.ndarray[Any, Any]:
    frequencies = np.asarray(given)
    if frequencies.shape != (rows,) or frequencies.dtype.kind not in "iuf":
        raise ValueError(
            f"`frequencies` must have one number for each of the table's {rows:,} rows. "
            f"Received: shape={frequencies.shape}, dtype={frequencies.dtype}"
        )
    if len(bad := np.flatnonzero(~np.isfinite(frequencies) | (frequencies < 0))):
        checks.reject(f"frequencies[{bad[0]}]", frequencies[bad[0]].item(), "finite, and 0 or more")
    if not frequencies[first_id:].any():
        raise ValueError("`frequencies` must be above 0 for some id that is not padding.")
    return frequencies


def last_tickets(frequencies: np.ndarray[Any, Any], first_id: int) -> np.ndarray[Any, Any]:
    """For each id, how many tickets it and those before it hold. Any frequency above 0 gets one."""
    shares = frequencies.astype("float64")
    shares[:first_id] = 0
    is_drawn = shares > 0
    spare = TICKETS - np.count_nonzero(is_drawn)
    sums = np.cumsum(shares)
    return np.asarray(np.round(sums / sums[-1] * spare) + np.cumsum(is_drawn), "int32")
