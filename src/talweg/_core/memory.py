"""Reading and writing large variables where they lie, so that no table is in memory twice."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import keras
import numpy as np

from talweg._core.keras_hooks.callers import running_fits
from talweg._core.keras_hooks.watching import filling, own_writes
from talweg.backend import Tensor, Variable, native, processes
from talweg.backend.process_protocol import WritableShard
from talweg.backend.scopes import current_stateless_scope

Array: TypeAlias = np.ndarray[Any, Any]

FEWEST_ENTRIES = 2**21  # a copy of fewer does no harm


def is_worth_it(variable: Variable) -> bool:
    is_large = isinstance(variable, keras.Variable) and math.prod(variable.shape) >= FEWEST_ENTRIES
    if not is_large or variable.dtype in ("string", "bool"):
        return False
    return not (native.is_tracing() or current_stateless_scope())


def on_host(x: Tensor) -> Array:
    """For reading. It borrows the tensor's memory if that is on the host."""
    dtype = keras.backend.standardize_dtype(x.dtype)
    return np.asarray(native.host_bytes(x).view(dtype).reshape(tuple(x.shape)))


def _is_in_fit() -> bool:
    return any(True for _ in running_fits())


def memory_of(variable: Variable) -> Array | None:
    """`Backend.own_memory`, where that is worth it. Nobody hears of what is written there."""
    if not is_worth_it(variable):
        return None
    with own_writes():
        memory: Array | None = native.own_memory(variable, _is_in_fit())
    return memory


@contextmanager
def assigning(variable: Variable) -> Iterator[Array]:
    """What the block makes of this array of its value is then assigned, in place if it can be."""
    if memory_of(variable) is None:
        yield (value := np.array(variable.numpy()))
        variable.assign(value)
    else:
        with filling(variable):
            yield np.asarray(memory_of(variable))


@contextmanager
def assigning_own_shards(variable: Variable) -> Iterator[list[WritableShard]]:
    """`assigning`, for a variable that is spread over several processes."""
    with (
        filling(variable),
        own_writes(),
        processes.writing_own_shards(variable, _is_in_fit()) as own,
    ):
        yield own


def overwrite(copy: Variable, value: Tensor) -> None:
    """Give it a copy of the value."""
    if (memory := memory_of(copy)) is None:
        native.write(copy, native.copy(value))
    else:
        memory[...] = on_host(value)


def rows_on_host(variable: Variable, rows: Array) -> Array:
    """A copy of some rows, with their very bits."""
    return np.array(on_host(native.read_rows(variable, native.tensor(rows, "int32"))))


def set_rows(variable: Variable, pieces: Iterable[tuple[Array, Array]]) -> None:
    """Each piece has some rows' ids, and their values or one value for all."""
    if is_worth_it(variable) and memory_of(variable) is None:  # on a device, or on several
        for rows, values in pieces:
            whole = np.broadcast_to(values, (len(rows), *variable.shape[1:])).copy()
            native.write_rows(variable, native.tensor(rows, "int32"), native.tensor(whole))
        return
    with assigning(variable) as target:
        for rows, values in pieces:
            target[rows] = values
