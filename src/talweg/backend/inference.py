"""Any other back end of Keras, such as NumPy or OpenVINO, on which models load and predict.

It has the part of `protocol.Backend` that layers, losses, metrics and schedules need, and that
which builds an optimizer to hold a saved model's state. Nothing trains here.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import keras
from keras import ops

from talweg.backend import self_placing, uncompiled
from talweg.backend.protocol import FindRenewal, Function, Tensor, Variable

absolute = ops.absolute
copy = ops.copy
cos = ops.cos
exp = ops.exp
expand_dims = ops.expand_dims
expm1 = ops.expm1
floor = ops.floor
isfinite = ops.isfinite
log1p = ops.log1p
maximum = ops.maximum
minimum = ops.minimum
reshape = ops.reshape
sign = ops.sign
sqrt = ops.sqrt
where = ops.where
zeros_like = ops.zeros_like

placed = self_placing.placed
on_device_of = self_placing.on_device_of
start_counter = self_placing.start_counter


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """The rest of the protocol."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _refuse_to_train


def _refuse_to_train(*arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        "talweg trains on the Keras back ends 'tensorflow', 'jax' and 'torch'; on others, models "
        f"only load and predict. Received: KERAS_BACKEND={keras.backend.backend()!r}"
    )


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    converted = ops.convert_to_tensor(value)
    return converted if dtype is None else ops.cast(converted, dtype)


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return ops.cast(value, keras.backend.standardize_dtype(other.dtype))


def blend(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return ops.where(share < 1, start + (end - start) * share, end)


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    if axes is None:
        return ops.sum(x)
    return ops.sum(x, tuple(axes), keepdims) if axes else x


def nonzero_rows(x: Tensor) -> Tensor:
    return ops.any(x != 0, axis=tuple(range(1, len(x.shape))))


def host_bytes(x: Tensor) -> Any:
    return ops.convert_to_numpy(x).ravel().view("uint8")


def own_memory(variable: Variable, is_in_fit: bool) -> Any:
    return None


def has_value(variable: Variable) -> bool:
    return True


def was_restored(variables: Sequence[Variable]) -> bool:
    return False


def read(variable: Variable) -> Tensor:
    return ops.convert_to_tensor(variable)


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(ops.convert_to_numpy(value))  # OpenVINO would keep the graph that computes it


read_counter, write_counter = read, write


def known_values(arrays: Sequence[Any]) -> list[Any]:
    return [ops.convert_to_numpy(x) for x in arrays]


def integer_rows_dtype(dtype: str, stand_in: str) -> str:
    return dtype


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return ops.take(variable, ids, axis=0)


def lookup(table: Variable, ids: Tensor) -> Tensor:
    return ops.take(table, ids, axis=0)


def exchange_if(
    condition: Tensor, pairs: Iterable[tuple[Variable, Variable]], readers: Sequence[Tensor] = ()
) -> None:
    if ops.convert_to_numpy(condition):
        for first, second in pairs:
            held = copy(read(first))
            write(first, read(second))
            write(second, held)


def is_tracing() -> bool:
    return False


is_within_step = is_tracing


def compiled_settings(find_renewal: FindRenewal) -> uncompiled.Settings:
    return uncompiled.Settings(tensor)


def summed_replicas() -> int:
    return 1


def share_copies(weight: Variable, copies: Sequence[Variable]) -> None:
    """Nothing to do: a weight has one value from the start."""


def share_rows(tables: Sequence[Variable]) -> None:
    """Nothing to do: there are no replicas."""


def may_train() -> bool:
    return False


def as_update(function: Function) -> Function:
    return function


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    return nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    return nullcontext()
