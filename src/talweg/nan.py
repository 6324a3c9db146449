"""Reductions that skip missing entries, in the value and in the gradient.

"Missing" means not finite. The gradient is exactly 0 at every missing entry and for every empty
slice, even when the gradient from upstream is NaN there. That covers each function's own inputs;
gaps in labels need `talweg.losses.IgnoreMissing`.
"""

import math
from typing import Any

import keras

from talweg.backend import Tensor
from talweg.missing import layers, reductions
from talweg.missing.reductions import Axis, float_dtype

__all__ = ["linear_combination", "reduce_nanmean", "reduce_nansum"]


def reduce_nanmean(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean of the finite entries; NaN for a slice with none.

    Example:
        >>> float(talweg.nan.reduce_nanmean([1.0, np.nan, 3.0]))
        2.0
    """
    if _is_symbolic(x):
        return layers.ReduceNanMean(axis, keepdims, dtype=float_dtype([x]))(x)
    return reductions.reduce_nanmean(x, axis, keepdims)


def reduce_nansum(
    x: Tensor,
    weight: Tensor | None = None,
    axis: Axis = None,
    default: float = math.nan,
    keepdims: bool = False,
) -> Tensor:
    """The sum of `x * weight` where both are finite; `default` for a slice with no such entry."""
    if _is_symbolic(x, weight):
        layer = layers.ReduceNanSum(None, axis, default, keepdims, dtype=float_dtype([x]))
        return layer(x, weight=weight)
    return reductions.reduce_nansum(x, weight, axis, default, keepdims)


def linear_combination(x: Tensor, val_1: Tensor, val_2: Tensor) -> Tensor:
    """`(1 - x) * val_1 + x * val_2`, with broadcasting; NaN where any of the three is missing."""
    if _is_symbolic(x, val_1, val_2):
        layer = layers.NanLinearCombination(dtype=float_dtype([x, val_1, val_2]))
        return layer(x=x, val_1=val_1, val_2=val_2)
    return reductions.linear_combination(x, val_1, val_2)


def _is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in values)
