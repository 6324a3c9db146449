"""The layout of a keyed table's directory, which the kernel shares with the other paths.

Place `p` of the directory says who holds row `p` of the table. Places come in buckets, and a key
lies in one of the two buckets that its hash names. In a step, the keys that have a place are first
marked as seen. Then each other key, in the batch's order, takes a place that is empty or else held
by a stranger not seen in this step: in the bucket with more of those, the one that is idle longest.
A stranger's row is never trained, so it is clean when the stranger is admitted.
"""

BUCKET = 16

LOW, HIGH, COUNT, SEEN = FIELDS = range(4)
"""A place's int32 fields. `COUNT` is negative for a stranger. An empty place is all zeros."""

STEPS, REFUSED, EVICTED = TALLIES = range(3)
"""The rows of the tallies. Each is two digits in base `TURN`, the lower one first."""

TURN = 2**30
"""`SEEN` is a step from 1 to this, and then starts again. `COUNT` stops there."""

FALL_BACK_ROW, PADDING_ROW = range(2)
"""Counted from the table's capacity."""

CAPACITY, ADMIT_AFTER, HAS_PADDING, PADDING_LOW, PADDING_HIGH = SETTINGS = range(5)

MIX_FACTORS, MIX_OFFSET = (0x7FEB352D, 0x846CA68B - 2**32), 0x3C6EF372
"""The factors are those of Chris Wellons's "lowbias32". Stored tables depend on all three."""

EMPTY_WORTH = BUCKET + 1
"""In the choice of a bucket, one empty place outweighs any number of strangers' places."""
