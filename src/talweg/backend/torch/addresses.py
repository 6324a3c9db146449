"""Proving that a kernel may use the memory of many tensors, at a cost that suits each step.

Each question is put to all tensors at once, by `map`, which takes half the time of a loop.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from talweg.backend.protocol import Tensor

Array: TypeAlias = np.ndarray[Any, Any]

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_FLOAT_SIZE = 4


def addresses_of(tensors: Sequence[Tensor], lengths: list[int]) -> Array | None:
    """None unless each tensor is just so many float32 numbers in a row, in the host's memory."""
    is_plain = (
        set(map(type, tensors)) <= _PLAIN
        and set(map(attrgetter("dtype"), tensors)) == {torch.float32}
        and all(map(attrgetter("is_cpu"), tensors))
        and all(map(torch.Tensor.is_contiguous, tensors))
        and list(map(torch.Tensor.numel, tensors)) == lengths
    )
    if not is_plain:
        return None
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    # Sharding frees a tensor's memory, and leaves it its shape.
    lacks_memory = 0 in addresses and any(
        n for n, a in zip(lengths, addresses, strict=True) if not a
    )
    return None if lacks_memory else np.array(addresses, "int64")


def layout_of(tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> list[list[Any]]:
    """While this stays the same, the tensors' addresses stay safe to use.

    Any of them may move. Those that are the model's `weights` may also be given another view of
    their own memory.
    """
    return [
        list(map(torch.Tensor.data_ptr, tensors)),
        list(map(torch.Tensor.is_contiguous, weights)),
        list(map(attrgetter("nbytes"), weights)),
    ]


class Written(NamedTuple):
    """The memory of tensors that lie apart from each other.

    Attributes:
        addresses: In the order of the tensors.
        starts, ends: In rising order, and without the empty tensors.
    """

    addresses: Array
    starts: Array
    ends: Array

    @classmethod
    def of(cls, tensors: Sequence[Tensor], lengths: list[int]) -> "Written | None":
        if (addresses := addresses_of(tensors, lengths)) is None:
            return None
        sizes = np.array(lengths, "int64") * _FLOAT_SIZE
        starts, ends = np.sort(addresses[sizes > 0]), np.sort((addresses + sizes)[sizes > 0])
        return None if np.any(ends[:-1] > starts[1:]) else cls(addresses, starts, ends)

    def overlapping(self, addresses: Array, lengths: Array) -> Array:
        """For each of some other tensors, whether it shares any of this memory."""
        begun_before_its_end = self.starts.searchsorted(addresses + lengths * _FLOAT_SIZE, "left")
        over_by_its_start = self.ends.searchsorted(addresses, "right")
        return np.asarray(begun_before_its_end > over_by_its_start)
