"""The arithmetic of `talweg.nan`, on real tensors."""

import math
import numbers
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import keras
import numpy as np

from talweg._core import checks
from talweg.backend import Tensor, native

Axis: TypeAlias = int | Sequence[int] | None

# Throughout, inputs and results pass through `where`: unlike a product with a mask, it stops a
# NaN in both directions.


def reduce_nanmean(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    (x,), dtype = _widened([x], deciding=1)
    axes, present = _axes(axis, x.shape), native.isfinite(x)
    count = native.total(native.cast_like(present, x), axes, keepdims)
    mean = native.total(native.where(present, x, 0.0), axes, keepdims) / native.maximum(count, 1.0)
    return native.tensor(native.where(count > 0, mean, math.nan), dtype)


def reduce_nansum(
    x: Tensor,
    weight: Tensor | None = None,
    axis: Axis = None,
    default: float = math.nan,
    keepdims: bool = False,
) -> Tensor:
    (x, weight), dtype = _widened([x, 1.0 if weight is None else weight], deciding=1)
    _check_broadcast(x=x, weight=weight)
    present = native.isfinite(x) & native.isfinite(weight)
    axes = _axes(axis, present.shape)
    terms = native.where(present, x, 0.0) * native.where(present, weight, 0.0)
    count = native.total(native.cast_like(present, x), axes, keepdims)
    fallback = native.tensor(default, _dtype_of(x))
    return native.tensor(
        native.where(count > 0, native.total(terms, axes, keepdims), fallback), dtype
    )


def linear_combination(x: Tensor, val_1: Tensor, val_2: Tensor) -> Tensor:
    (x, val_1, val_2), dtype = _widened([x, val_1, val_2], deciding=3)
    _check_broadcast(x=x, val_1=val_1, val_2=val_2)
    present = native.isfinite(x) & native.isfinite(val_1) & native.isfinite(val_2)
    x, val_1, val_2 = (native.where(present, value, 0.0) for value in (x, val_1, val_2))
    return native.tensor(native.where(present, (1 - x) * val_1 + x * val_2, math.nan), dtype)


def _dtype_of(value: Any) -> str:
    return str(keras.backend.standardize_dtype(value.dtype))


def float_dtype(values: Sequence[Any]) -> str:
    """That of the floating-point tensors; arrays have a say only without those."""
    tensors = [
        v for v in values if hasattr(v, "dtype") and not isinstance(v, np.ndarray | np.generic)
    ]
    typed = tensors or [native.tensor(v) for v in values if hasattr(v, "dtype")]
    dtypes = {_dtype_of(value) for value in typed if keras.backend.is_float_dtype(value.dtype)}
    if len(dtypes) > 1:
        return "float64" if "float64" in dtypes else "float32"
    return dtypes.pop() if dtypes else str(keras.config.floatx())


def _widened(values: Sequence[Any], deciding: int) -> tuple[list[Tensor], str]:
    """The values in at least float32, and the result's dtype, which the first few decide."""
    dtype = float_dtype(values[:deciding])
    wide = "float64" if dtype == "float64" else "float32"
    return [native.placed(native.tensor(value, wide)) for value in values], dtype


def _axes(axis: Any, shape: Sequence[int | None]) -> list[int]:
    rank = len(shape)
    if axis is None:
        return list(range(rank))
    listed = axis.tolist() if isinstance(axis, np.ndarray) else axis
    listed = list(listed) if isinstance(listed, Sequence) else [listed]
    if not all(isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in listed):
        checks.reject("axis", axis, "None, an integer or several")
    if not all(-rank <= a < rank for a in listed):
        checks.reject("axis", axis, f"within an input of shape {tuple(shape)}")
    axes = [int(a) % rank for a in listed]
    if len(set(axes)) < len(axes):
        checks.reject("axis", axis, "free of repeats")
    return axes


def _check_broadcast(**tensors: Tensor) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for sizes in zip_longest(*(shape[::-1] for shape in shapes.values())):
        if len({size for size in sizes if isinstance(size, int) and size != 1}) > 1:
            received = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
            raise ValueError(f"The inputs must broadcast against each other. Received: {received}")
