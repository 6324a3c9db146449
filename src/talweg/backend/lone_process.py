"""`Processes` for a back end that has only one. The others borrow what they do no differently."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from talweg.backend.process_protocol import BatchShare, Shard, WritableShard
from talweg.backend.protocol import Tensor, Variable

have_own_variables = False


def is_chief(model: Any) -> bool:
    return True


def count(model: Any) -> int:
    return 1


def wait_for_all(model: Any) -> None:
    """Nothing to do: there are no others."""


def place() -> tuple[int, int]:
    return 0, 1


def exchange(message: bytes) -> list[bytes]:
    return [message]


def why_no_shared_run(model: Any) -> str | None:
    return None


def batch_share() -> BatchShare:
    return BatchShare()


def copy_from_chief(variables: Sequence[Variable]) -> None:
    """Nothing to do: there is only one value of each."""


def is_spread(variable: Variable) -> bool:
    return False


def shards(x: Tensor, name: str) -> list[Shard]:
    return []


@contextmanager
def writing_own_shards(variable: Variable, is_in_fit: bool) -> Iterator[list[WritableShard]]:
    values = np.array(variable.numpy())
    yield [((0,) * values.ndim, values)]
    variable.assign(values)


def laid_out(
    shape: tuple[int, ...], dtype: str, layout: Any, fill: Callable[[Variable], Any]
) -> Tensor:
    fill(whole := keras.Variable(np.zeros(shape, dtype), trainable=False, name="whole"))
    return keras.distribution.distribute_tensor(whole.value, layout)
