"""Keras's three kinds of clipping, at the cost of the touched rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import keras

from talweg._core.variables import widest_dtype
from talweg.backend import Tensor, native
from talweg.engine.gradients import Gradient, map_values, scaled, values_of

# By these factors, the squares of the largest numbers can be summed.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-540}


class Limits(NamedTuple):
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Limits":
        return cls(optimizer.clipnorm, optimizer.clipvalue, optimizer.global_clipnorm)


KINDS = Limits._fields


def clipped(gradients: list[Gradient], limits: Limits, times: float = 1.0) -> list[Gradient]:
    """Clip to `times` the limits."""
    if limits.clipvalue:
        gradients = clip_each_by_value(gradients, limits.clipvalue * times)
    if limits.clipnorm:
        gradients = clip_each_by_norm(gradients, limits.clipnorm * times)
    if limits.global_clipnorm:
        gradients = clip_by_global_norm(gradients, limits.global_clipnorm * times)
    return gradients


def clip_each_by_value(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    return [
        map_values(lambda x: native.minimum(native.maximum(x, -limit), limit), gradient)
        for gradient in gradients
    ]


def clip_each_by_norm(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    return [scaled(gradient, _factor([gradient], limit)) for gradient in gradients]


def clip_by_global_norm(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    if not gradients:
        return []
    factor = _factor(gradients, limit)
    return [scaled(gradient, factor) for gradient in gradients]


def global_norm(values: Sequence[Tensor], dtype: str, times: float = 1.0) -> Tensor:
    """`times` the norm of all tensors together, also if its square is beyond the dtype."""
    if not values:
        return native.tensor(0.0, dtype)
    values = native.join_small(values)

    def norm_by(unit: float) -> Tensor:
        norm = native.norm(values, dtype, unit)
        return norm if times == unit else norm * (times / unit)

    norm = norm_by(1.0)
    return _unless_overflown(norm, norm, partial(norm_by, _SHRINK[dtype]))


def _factor(gradients: Sequence[Gradient], limit: float) -> Tensor:
    """What brings the norm of all down to the limit, also if its square is beyond their dtype."""
    values = [values_of(gradient) for gradient in gradients]
    dtype = widest_dtype(values)

    def factor_by(unit: float) -> tuple[Tensor, Tensor]:
        shrunk = values if unit == 1 else [x * unit for x in values]
        norm = native.sqrt(sum(native.tensor(native.total(x * x), dtype) for x in shrunk))
        # As in Keras, an infinite gradient gives NaN, not a step of zero that would hide it.
        return limit * unit / native.maximum(norm, limit * unit) + (norm - norm), norm

    factor, norm = factor_by(1.0)
    return _unless_overflown(norm, factor, lambda: factor_by(_SHRINK[dtype])[0])


def _unless_overflown(norm: Tensor, result: Tensor, again_shrunk: Callable[[], Tensor]) -> Tensor:
    fits = native.isfinite(norm)
    if native.branches_freely(fits):
        return native.choose(fits, lambda: result, again_shrunk)
    return native.where(fits, result, again_shrunk())
