"""Cautious updates (Liang et al., 2024), for any element-wise rule."""

import math

from talweg.backend import Tensor, native


def cautious(weight: Tensor, proposed: Tensor, gradient: Tensor, is_lazy: bool) -> Tensor:
    """Move only the entries that go against their gradient, and those further to make up."""
    change = weight - proposed
    agrees = native.sign(change) * native.sign(gradient) > 0
    if is_lazy:  # untouched rows and padding do not count
        rows = native.total(native.cast_like(native.nonzero_rows(gradient), weight))
        size = rows * math.prod(weight.shape[1:])
    else:
        size = math.prod(weight.shape)
    boost = size / (native.total(native.cast_like(agrees, weight)) + 1)
    # A NaN disagrees with everything, and must not be hidden by that.
    return native.where(agrees | ~native.isfinite(change), weight - change * boost, weight)
