"""Row-sparse gradients, and the one form that the engine works on."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from talweg.backend import Tensor, Variable, native
from talweg.engine.variables import path_of, working_dtype


class Rows(NamedTuple):
    """A row-sparse gradient, which `apply` accepts on every back end.

    Attributes:
        indices: Integer row ids, of any shape. Repeated ids are summed.
        values: One gradient row for each id: shape `indices.shape + variable.shape[1:]`.

    Example:
        >>> table = keras.Variable(np.ones((3, 2), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.SGD(0.25, lazy=True)
        >>> optimizer.apply([talweg.Rows([2, 2], [[1.0, 0.0], [1.0, 1.0]])], [table])
        >>> table.numpy().tolist()
        [[1.0, 1.0], [1.0, 1.0], [0.5, 0.75]]
    """

    indices: Tensor
    values: Tensor


class TouchedRows(Rows):
    """Rows as `Backend.merge_rows` leaves them: each touched row once, perhaps with padding."""

    __slots__ = ()


Gradient: TypeAlias = Any
"""A dense tensor or `TouchedRows`, in the variable's working dtype."""


def is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, Rows) or native.sparse_parts(gradient) is not None


def standardize(gradient: Any, variable: Variable, is_table: bool) -> Gradient:
    """Check a gradient; give a table's as `TouchedRows` where possible, all else dense."""
    if not isinstance(gradient, TouchedRows):
        parts = gradient if isinstance(gradient, Rows) else native.sparse_parts(gradient)
        if parts is None and is_table:
            parts = native.traced_parts(gradient)
        if parts is None or _shape_of(gradient) not in (None, tuple(variable.shape)):
            return _checked_dense(gradient, variable)
        ids, values = flatten_rows(Rows(*parts), variable)
        gradient = TouchedRows(*native.merge_rows(ids, values, variable.shape[0]))
    return gradient if is_table else as_dense(gradient, variable)


def flatten_rows(rows: Rows, variable: Variable) -> Rows:
    """Check that the rows fit the variable, and give them as a vector of ids and its rows."""
    path, shape = path_of(variable), tuple(variable.shape)
    if not shape:
        raise ValueError(f"The gradient of {path!r} is row-sparse, but a scalar has no rows.")
    known_ids = native.concrete(rows.indices)
    if known_ids is not None and known_ids.size == 0 and 0 in np.shape(rows.values):
        return Rows(
            native.tensor(np.zeros(0, "int32")),
            native.tensor(np.zeros((0, *shape[1:])), working_dtype(variable)),
        )
    ids, values = native.tensor(rows.indices), native.tensor(rows.values, working_dtype(variable))
    id_dtype = keras.backend.standardize_dtype(ids.dtype)
    if not _compatible(values.shape, (*ids.shape, *shape[1:])):
        raise ValueError(
            f"The gradient of {path!r} needs one row of shape {shape[1:]} for each id. Received: "
            f"indices of shape {tuple(ids.shape)}, values of shape {tuple(values.shape)}"
        )
    if "int" not in id_dtype:
        raise ValueError(f"The row ids for {path!r} must be integers. Received: dtype={id_dtype}")
    if known_ids is not None and (known_ids.min() < 0 or known_ids.max() >= shape[0]):
        stray = known_ids[(known_ids < 0) | (known_ids >= shape[0])][0]
        raise ValueError(f"The row ids for {path!r} must be in [0, {shape[0]}). Received: {stray}")
    return Rows(native.reshape(ids, (-1,)), native.reshape(values, (-1, *shape[1:])))


def as_dense(gradient: Gradient, variable: Variable) -> Tensor:
    if isinstance(gradient, TouchedRows):
        return native.densify(gradient.indices, gradient.values, variable.shape[0])
    return gradient


def values_of(gradient: Any) -> Tensor:
    """A tensor that holds all of the non-zero entries of a gradient in any form."""
    parts = gradient if isinstance(gradient, Rows) else native.sparse_parts(gradient)
    return gradient if parts is None else parts[1]


def scaled(gradient: Any, factor: Tensor) -> Any:
    """Multiply a gradient in any form by a scalar, and keep that form."""
    if isinstance(gradient, Rows):
        return gradient._replace(values=native.scaled(gradient.values, factor))
    return native.scaled(gradient if is_sparse(gradient) else native.tensor(gradient), factor)


def map_values(function: Callable[[Tensor], Tensor], gradient: Gradient) -> Gradient:
    """Apply a function that keeps zeros zero."""
    if isinstance(gradient, TouchedRows):
        return TouchedRows(gradient.indices, function(gradient.values))
    return function(gradient)


def along_rows(vector: Tensor, rank: int) -> Tensor:
    """Shape one value a row so that it broadcasts against a table of the given rank."""
    return native.reshape(vector, (-1,) + (1,) * (rank - 1))


def _checked_dense(gradient: Any, variable: Variable) -> Tensor:
    dense = native.tensor(gradient, working_dtype(variable))
    if _shape_of(dense) is not None and not _compatible(dense.shape, variable.shape):
        raise ValueError(
            f"The gradient of {path_of(variable)!r} must have its shape, "
            f"{tuple(variable.shape)}. Received: shape={tuple(dense.shape)}"
        )
    return dense


def _shape_of(gradient: Any) -> tuple[int | None, ...] | None:
    shape = getattr(gradient, "shape", None)
    return None if shape is None or getattr(shape, "rank", 0) is None else tuple(shape)


def _compatible(shape: Any, other: Any) -> bool:
    return len(shape) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(shape, other, strict=True)
    )
