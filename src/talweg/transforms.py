"""Gradient transformers for `optimizers.Transformed`.

Both work unit by unit. A unit is an output of a kernel (its last axis), or a row of a variable
named `embeddings`, so an embedding table keeps its fast path.
"""

import math
from typing import Any

from talweg._core import checks
from talweg._core.serialization import constructor_config, register
from talweg._core.variables import name_of
from talweg.backend import Tensor, Variable, native
from talweg.engine.context import Pairs
from talweg.engine.gradients import TouchedRows, as_dense

__all__ = ["AdaptiveGradientClipping", "GradientCentralization"]


class _UnitWise:
    accepts_rows = True

    def transform(self, gradient: Tensor, weight: Tensor, axes: list[int]) -> Tensor:
        """`axes` are those that one unit spans."""
        raise NotImplementedError

    def __call__(self, pairs: Pairs) -> Pairs:
        return [(self._one(gradient, variable), variable) for gradient, variable in pairs]

    def _one(self, gradient: Any, variable: Variable) -> Any:
        rank = len(variable.shape)
        if rank > 1 and name_of(variable) == "embeddings":
            axes = list(range(1, rank))
            if isinstance(gradient, TouchedRows):
                ids, values = gradient
                values = self.transform(values, native.read_rows(variable, ids), axes)
                # Merged anew, as a row may have become zero, and so untouched.
                return TouchedRows(*native.merge_rows(ids, values, variable.shape[0]))
        else:
            axes = list(range(max(rank - 1, min(rank, 1))))
        return self.transform(as_dense(gradient, variable), native.read(variable), axes)

    def get_config(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=_UnitWise)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**config)


@register
class AdaptiveGradientClipping(_UnitWise):
    """Clips each unit's gradient to `clipping * max(norm(weight), epsilon)` (Brock et al., 2021).

    A vector, such as a bias, is one unit.
    """

    def __init__(self, clipping: float = 0.01, epsilon: float = 1e-3) -> None:
        self.clipping = checks.positive("clipping", clipping)
        self.epsilon = checks.positive("epsilon", epsilon)

    def transform(self, gradient: Tensor, weight: Tensor, axes: list[int]) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return native.sqrt(native.total(x * x, axes, keepdims=True))

        limit = self.clipping * native.maximum(
            norm(native.cast_like(weight, gradient)), self.epsilon
        )
        return gradient * (limit / native.maximum(norm(gradient), limit))


@register
class GradientCentralization(_UnitWise):
    """Subtracts each unit's mean from its gradient (Yong et al., 2020).

    Vectors, and units of one number, which would lose their whole gradient, are left alone.
    """

    def transform(self, gradient: Tensor, weight: Tensor, axes: list[int]) -> Tensor:
        size = math.prod(weight.shape[axis] for axis in axes)
        if len(weight.shape) < 2 or size == 1:
            return gradient
        return gradient - native.total(gradient, axes, keepdims=True) / size
