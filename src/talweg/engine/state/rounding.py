"""Stochastic rounding to half precision, and the form in which a table's slots hold bfloat16.

The noise is a hash of the position, the slot and the step. It needs no state, so a resumed run
repeats it, and it is the same on every back end, for rows, for whole tensors and in kernels.
"""

import math
from typing import Any

import keras
import numpy as np

from talweg.backend import Tensor, native
from talweg.kernels.program import NOISE_FACTORS, NOISE_STRIDE
from talweg.store.formats.pieces import Pieces

_LOW = 0xFFFF
DROPPED = {"bfloat16": _LOW, "float16": 0x1FFF}
"""The bits of a float32 that each lacks."""

OF_WEIGHT = -1
"""In the place of a slot's number."""

BITS = "int16"
"""The dtype of a table's slots, unless `Backend.integer_rows_dtype` has reason to use bfloat16.

On CPUs, older versions of XLA widen a whole bfloat16 array to write one row.
"""


def _mixed(x: Tensor) -> Tensor:
    """A bijection on 16 bits. The factors are below 2**15, so that no product leaves int32."""
    x = ((x & _LOW) * NOISE_FACTORS[0]) & _LOW
    x = ((x ^ (x // 256)) * NOISE_FACTORS[1]) & _LOW
    return x ^ (x // 128)


def noise(shape: tuple[int, ...], ids: Tensor | None, updates: Tensor) -> Tensor:
    """Uniform 16-bit integers for a tensor, or for its rows `ids`."""
    rows = keras.ops.arange(math.prod(shape[:1]), dtype="int32") if ids is None else ids
    rows = _mixed(native.tensor(rows, "int32") + _mixed(native.tensor(updates, "int32")))
    columns = _mixed(keras.ops.arange(math.prod(shape[1:]), dtype="int32"))
    return native.reshape(_mixed(rows[:, None] + columns), (-1, *shape[1:]) if shape else ())


def seed_for_kernels(updates: Tensor) -> Tensor:
    """All that `noise` reads of the count, as a float32 that holds it exactly."""
    return native.tensor(native.tensor(updates, "int32") & _LOW, "float32")


def rounded(x: Tensor, noise: Tensor, slot: int, dtype: str = "bfloat16") -> Tensor:
    """A float32 with no more digits than `dtype` has, whose expectation is `x`."""
    dropped = DROPPED[dtype]
    added = (noise + slot * NOISE_STRIDE) & dropped
    bits = (native.bitcast(native.tensor(x, "float32"), "int32") + added) & ~dropped
    return native.where(native.isfinite(x), native.cast_like(native.bitcast(bits, "float32"), x), x)


def bits_of(x: Tensor) -> Tensor:
    """The upper half of each float32, which is its bfloat16."""
    return native.tensor(native.bitcast(native.tensor(x, "float32"), "int32") // (_LOW + 1), BITS)


def widened(stored: Tensor, dtype: str) -> Tensor:
    if keras.backend.standardize_dtype(stored.dtype) == BITS:
        stored = native.bitcast(native.tensor(stored, "int32") * (_LOW + 1), "float32")
    return native.tensor(stored, dtype)


def converted(value: Any, dtype: str) -> Any:
    """Host numbers for a variable of `dtype`, where either side may be bits."""
    if isinstance(value, Pieces) and value.dtype == dtype:
        return value
    array = np.asarray(value)
    if (array.dtype == BITS) == (dtype == BITS):
        return array
    if dtype == BITS:
        return array.astype("bfloat16").view(BITS)
    return array.view("bfloat16").astype("float32")
