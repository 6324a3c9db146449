"""Memory of a framework's as a NumPy array that can be written."""

import ctypes
import math
from typing import Any

import numpy as np


def array_at(address: int, shape: tuple[int, ...], dtype: Any, owner: object) -> Any:
    """It keeps `owner` alive."""
    memory: Any = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(
        address
    )
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)
