"""Keras's three kinds of clipping, at the cost of the touched rows."""

from collections.abc import Sequence

from talweg._core.variables import widest_dtype
from talweg.backend import Tensor, native
from talweg.engine.gradients import Gradient, map_values, scaled, values_of


def clip_each_by_value(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    return [
        map_values(lambda x: native.minimum(native.maximum(x, -limit), limit), gradient)
        for gradient in gradients
    ]


def clip_each_by_norm(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    return [
        scaled(gradient, limit / native.maximum(native.sqrt(_squared_norm(gradient)), limit))
        for gradient in gradients
    ]


def clip_by_global_norm(gradients: Sequence[Gradient], limit: float) -> list[Gradient]:
    if not gradients:
        return []
    dtype = widest_dtype(map(values_of, gradients))
    norm = native.sqrt(sum(native.tensor(_squared_norm(g), dtype) for g in gradients))
    # As in Keras, an infinite norm gives NaN, not a step of zero that would hide it.
    factor = limit / native.maximum(norm, limit) + (norm - norm)
    return [scaled(gradient, factor) for gradient in gradients]


def _squared_norm(gradient: Gradient) -> Tensor:
    values = values_of(gradient)
    return native.total(values * values)
