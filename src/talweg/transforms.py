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
from talweg.engine.gradients import Pairs, TouchedRows, as_dense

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
    """Clips the gradient of each unit relative to the size of that unit's weights.

    Pass it to `talweg.optimizers.Transformed`. For each unit it computes

        limit = clipping * max(norm(weight), epsilon)
        gradient = gradient * min(1, limit / norm(gradient))

    A unit is one output of a kernel, which is one index on its last axis. In a variable named
    `embeddings` a unit is a row, so a lazy table keeps its fast path. A vector, such as a bias, is
    one unit.

    Args:
        clipping: The largest allowed ratio of the gradient's norm to the weights' norm.
        epsilon: The least norm that the weights count as having, so that weights at 0 can move.

    Example:
        The weights have the norm 5, so the gradient is cut from the norm 10 to 0.5.

        >>> kernel = keras.Variable(np.array([[3.0], [4.0]], "float32"))
        >>> clip = talweg.transforms.AdaptiveGradientClipping(clipping=0.1)
        >>> optimizer = talweg.optimizers.Transformed(talweg.optimizers.SGD(1.0), [clip])
        >>> optimizer.apply([keras.ops.array([[6.0], [8.0]])], [kernel])
        >>> print(kernel.numpy().ravel().round(2))
        [2.7 3.6]

    Reference:
        Brock et al., "High-Performance Large-Scale Image Recognition Without Normalization", 2021,
        arXiv:2102.06171.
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
    """Subtracts from the gradient of each unit the mean of that gradient.

    Pass it to `talweg.optimizers.Transformed`. It takes no arguments.

    A unit is one output of a kernel, which is one index on its last axis. In a variable named
    `embeddings` a unit is a row, so a lazy table keeps its fast path. Vectors, such as biases, are
    left alone. So are units of a single number, which would lose their whole gradient.

    Example:
        The gradient has the mean 2, so the optimizer gets -1 and 1.

        >>> kernel = keras.Variable(np.zeros((2, 1), "float32"))
        >>> centralize = talweg.transforms.GradientCentralization()
        >>> optimizer = talweg.optimizers.Transformed(talweg.optimizers.SGD(1.0), [centralize])
        >>> optimizer.apply([keras.ops.array([[1.0], [3.0]])], [kernel])
        >>> kernel.numpy().tolist()
        [[1.0], [-1.0]]

    Reference:
        Yong et al., "Gradient Centralization: A New Optimization Technique for Deep Neural
        Networks", 2020, arXiv:2004.01461.
    """

    def transform(self, gradient: Tensor, weight: Tensor, axes: list[int]) -> Tensor:
        size = math.prod(weight.shape[axis] for axis in axes)
        if len(weight.shape) < 2 or size == 1:
            return gradient
        return gradient - native.total(gradient, axes, keepdims=True) / size
