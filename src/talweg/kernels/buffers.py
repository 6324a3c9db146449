"""What a kernel is called with: a list of buffers, each described by five 64-bit integers.

| Buffer | Holds |
|---|---|
| settings | int32: the most threads, two flags, and each table's row count |
| numbers | float32: the scalars of this call, in one column for all tables or in one for each |
| constants | float32: a row of the program's constants for each table |
| ids, values | For each table: int32 or int64 ids, and a float32 row for each |
| outputs | For each table in turn: its columns; ids, sums and their count; or norm and count |

A column in bfloat16 may also be given as the int16 of its bits.
"""

import math
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

Number = TypeVar("Number")

DTYPE_CODES = {"int16": 3, "int32": 4, "int64": 5, "float32": 11, "bfloat16": 16}
"""XLA's own, so that its buffers need no translation."""

SETTINGS, NUMBERS, CONSTANTS, FIRST_TABLE = range(4)
THREADS, ARE_MERGED, HUGE_PAGES, ROW_COUNTS = range(4)
MERGE_OUTPUTS = 3
MOST_ROWS = 2**31 - 1
MOST_IDS = 2**29


class Buffer(NamedTuple, Generic[Number]):
    """A matrix whose rows are contiguous, and lie `stride` entries apart."""

    address: Number
    dtype: Number
    rows: Number
    width: Number
    stride: Number


class Status(IntEnum):
    """A kernel's result. After any but `DONE`, nothing has been written."""

    DONE = 0
    BAD_BUFFERS = 1
    NO_MEMORY = 2


MESSAGES = {
    Status.BAD_BUFFERS: "talweg's row kernel was given buffers that do not fit each other.",
    Status.NO_MEMORY: "talweg's row kernel found no memory to merge the ids in.",
}
_NUMPY_CODES = {np.dtype(name): code for name, code in DTYPE_CODES.items()}


def buffer_of(array: np.ndarray[Any, Any]) -> Buffer[int]:
    """The caller keeps the array alive."""
    interface = array.__array_interface__
    if interface["strides"] is not None or not array.flags.aligned:
        raise ValueError(f"A kernel needs contiguous memory. Received: strides={array.strides}")
    shape = array.shape
    width = math.prod(shape[1:])
    return Buffer(interface["data"][0], _NUMPY_CODES.get(array.dtype, 0), shape[0], width, width)
