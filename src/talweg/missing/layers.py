"""The functions of `talweg.nan`, as layers."""

import math
from typing import Any

import keras
import numpy as np

from talweg._core.serialization import constructor_config, register
from talweg.backend import Tensor
from talweg.missing import reductions


class _NanLayer(keras.layers.Layer):
    def __init__(self, **arguments: Any) -> None:
        # Rounding to half precision first would turn large entries into missing ones.
        super().__init__(**{"autocast": False, **arguments})

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **constructor_config(self, stop_at=_NanLayer)}


def _plain(value: Any) -> Any:
    """As numbers and lists, which a config can hold."""
    if keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    return None if value is None else np.asarray(value).tolist()


@register
class ReduceNanMean(_NanLayer):
    """`talweg.nan.reduce_nanmean`."""

    def __init__(
        self, axis: reductions.Axis = None, keepdims: bool = False, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.axis = _plain(axis)
        self.keepdims = keepdims

    def call(self, x: Tensor) -> Tensor:
        return reductions.reduce_nanmean(x, self.axis, self.keepdims)


@register
class ReduceNanSum(_NanLayer):
    """`talweg.nan.reduce_nansum`. A `weight` that is computed or trained goes to the call."""

    def __init__(
        self,
        weight: Any = None,
        axis: reductions.Axis = None,
        default: float = math.nan,
        keepdims: bool = False,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        if isinstance(weight, keras.Variable | keras.KerasTensor):
            raise ValueError(f"Pass a weight that changes as `layer(x, weight=...)`: {weight!r}")
        self.weight = _plain(weight)
        self.axis = _plain(axis)
        self.default = float(default)
        self.keepdims = keepdims

    def call(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is not None and self.weight is not None:
            raise ValueError("`weight` was given both to the constructor and to the call.")
        if self.weight is not None:
            weight = np.array(self.weight, "float64")
        return reductions.reduce_nansum(x, weight, self.axis, self.default, self.keepdims)


@register
class NanLinearCombination(_NanLayer):
    """`talweg.nan.linear_combination`, called with its three inputs, or with a list of them."""

    def call(self, x: Tensor, val_1: Tensor | None = None, val_2: Tensor | None = None) -> Tensor:
        inputs = x if val_1 is None and val_2 is None else [x, val_1, val_2]
        if (
            not isinstance(inputs, list | tuple)
            or len(inputs) != 3
            or any(i is None for i in inputs)
        ):
            raise ValueError(f"Expected the inputs x, val_1 and val_2. Received: {inputs!r}")
        return reductions.linear_combination(*inputs)
