"""Facts about a variable, be it Keras's or a plain `tf.Variable`."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable


def path_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def name_of(variable: Variable) -> str:
    return path_of(variable).rpartition("/")[2]


def working_dtype(variable: Variable) -> str:
    """The dtype of its arithmetic and its state: squared gradients vanish in half precision."""
    return "float64" if keras.backend.standardize_dtype(variable.dtype) == "float64" else "float32"


def widest_dtype(variables: Iterable[Variable]) -> str:
    return "float64" if any(working_dtype(v) == "float64" for v in variables) else "float32"


def is_overwritten(variable: Variable) -> bool:
    """Whether its "gradient" is its next value, as for the scales of float8 training."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def layout_like(variable: Variable, shape: tuple[int, ...]) -> Any:
    """How to shard state of this shape: along the leading axes that it shares with the variable."""
    layout = keras_private.layout(variable)
    if layout is None or shape == tuple(variable.shape):
        return layout
    shared = zip(getattr(layout, "axes", ()), variable.shape, shape, strict=False)
    axes = [axis if theirs == ours else None for axis, theirs, ours in shared]
    if not any(axes):
        return None
    return keras.distribution.TensorLayout(
        axes + [None] * (len(shape) - len(axes)), layout.device_mesh
    )


def fetched(value: Any) -> Any:
    """A tensor or a variable as a NumPy array; all else as it is."""
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        return np.asarray(keras.ops.convert_to_numpy(value))
    return value


def plain_number(value: Any) -> Any:
    """A tensor, variable or array of one entry as a Python number; all else is left to a check."""
    value = fetched(value)
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
