"""Row-sparse gradients, and the one form that the engine works on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from talweg._core.variables import path_of, working_dtype
from talweg.backend import Tensor, Variable, native


class Rows(NamedTuple):
    """A gradient that is zero in all but some rows, which `apply` accepts on every back end.

    Use it in a training loop of your own, to give a lazy optimizer the gradient of a table without
    building a tensor of the table's size.

    Args:
        indices: The integer ids of the rows, in an array of any shape. The gradients of a repeated
            id are summed.
        values: One gradient row for each id, so its shape is `indices.shape + variable.shape[1:]`.

    Example:
        >>> table = keras.Variable(np.ones((3, 2), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.SGD(0.25, lazy=True)
        >>> optimizer.apply([talweg.Rows([2, 2], [[1.0, 0.0], [1.0, 1.0]])], [table])
        >>> table.numpy().tolist()
        [[1.0, 1.0], [1.0, 1.0], [0.5, 0.75]]
    """

    indices: Tensor
    values: Tensor


class CheckedRows(Rows):
    """A vector of ids with its rows, on the variable's device, which need no second check."""

    __slots__ = ()


class TouchedRows(CheckedRows):
    """Rows as `Backend.merge_rows` leaves them: each touched row once, perhaps with padding."""

    __slots__ = ()


Gradient: TypeAlias = Any
"""A dense tensor or `TouchedRows`, in the variable's working dtype."""


Pairs: TypeAlias = list[tuple[Any, Variable]]
"""Gradients, each with its variable."""


def parts_of(gradient: Any) -> tuple[Tensor, Tensor] | None:
    """The ids and values of a sparse gradient in any form, else None."""
    return gradient if isinstance(gradient, Rows) else native.sparse_parts(gradient)


def is_sparse(gradient: Any) -> bool:
    return parts_of(gradient) is not None


def checked(pairs: Sequence[tuple[Any, Variable]]) -> list[Any]:
    """The gradients on their variables' devices, with `Rows` flattened.

    An id that is known and out of range is an error. All are looked at together, as each look may
    mean a wait for a device.
    """
    if not pairs:
        return []
    gradients, unchecked = [gradient for gradient, _ in pairs], []
    for place in native.unusual_places(gradients, beside=pairs[0][1]):
        gradient, variable = pairs[place]
        if isinstance(gradient, CheckedRows):
            continue
        if parts := parts_of(gradient):
            unchecked.append((parts[0], variable))
        receive = _flattened if isinstance(gradient, Rows) else native.placed
        gradients[place] = receive(gradient, variable)
    known = native.known_values([ids for ids, _ in unchecked])
    for ids, (_, variable) in zip(known, unchecked, strict=True):
        if ids is not None and len(variable.shape):
            _check_range(ids, variable)
    return gradients


def _check_range(ids: np.ndarray[Any, Any], variable: Variable) -> None:
    row_count = variable.shape[0]
    if ids.size and (ids.min() < 0 or ids.max() >= row_count):
        stray = ids[(ids < 0) | (ids >= row_count)][0]
        raise ValueError(
            f"The row ids for {path_of(variable)!r} must be in [0, {row_count}). Received: {stray}"
        )


def rows_or_dense(gradient: Any, variable: Variable, is_table: bool) -> Any:
    """Of a `checked` gradient: `CheckedRows`, whose ids may repeat, or else a dense tensor."""
    if isinstance(gradient, CheckedRows):
        return gradient
    parts = parts_of(gradient)
    if parts is None and is_table:
        parts = native.traced_parts(gradient)
    shape = tuple(variable.shape)
    if parts is None or _shape_of(gradient) not in (None, shape):
        return _checked_dense(gradient, variable)
    ids, values = parts
    is_native = not isinstance(gradient, Rows) and len(ids.shape) == 1
    if is_native and native.is_dense_like(
        values, (*ids.shape, *shape[1:]), working_dtype(variable)
    ):
        return CheckedRows(ids, values)
    return _flattened(Rows(ids, values), variable)


def _flattened(rows: Rows, variable: Variable) -> CheckedRows:
    """Check that the rows fit the variable, and give them as a vector of ids and its rows."""
    path, shape, dtype = path_of(variable), tuple(variable.shape), working_dtype(variable)
    if not shape:
        raise ValueError(f"The gradient of {path!r} is row-sparse, but a scalar has no rows.")
    ids, values = native.tensor(rows.indices), native.tensor(rows.values, dtype)
    if 0 in tuple(ids.shape) and 0 in tuple(values.shape):  # such as `[]`, which has no dtype
        ids, values = native.tensor(ids, "int32"), native.reshape(values, (0, *shape[1:]))
        ids = native.reshape(ids, (0,))
    id_dtype = keras.backend.standardize_dtype(ids.dtype)
    if not _compatible(values.shape, (*ids.shape, *shape[1:])):
        raise ValueError(
            f"The gradient of {path!r} needs one row of shape {shape[1:]} for each id. Received: "
            f"indices of shape {tuple(ids.shape)}, values of shape {tuple(values.shape)}"
        )
    if "int" not in id_dtype:
        raise ValueError(f"The row ids for {path!r} must be integers. Received: dtype={id_dtype}")
    ids, values = native.placed(ids, variable), native.placed(values, variable)
    return CheckedRows(native.reshape(ids, (-1,)), native.reshape(values, (-1, *shape[1:])))


def as_dense(gradient: Gradient, variable: Variable) -> Tensor:
    if isinstance(gradient, TouchedRows):
        return native.densify(gradient.indices, gradient.values, variable.shape[0])
    return gradient


def values_of(gradient: Any) -> Tensor:
    """A tensor that holds all of the non-zero entries of a gradient in any form."""
    parts = parts_of(gradient)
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
