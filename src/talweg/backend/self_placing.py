"""The part of `protocol.Backend` that is about devices, where a framework places tensors itself."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from talweg.backend.protocol import Tensor, Variable


def placed(x: Tensor, beside: Variable | None = None) -> Tensor:
    return x


def unusual_places(gradients: Sequence[Any], beside: Variable) -> Iterable[int]:
    return range(len(gradients))


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext()


def start_counter(variable: Variable) -> None:
    """Nothing to do: a branch on a counter stays within the compiled step."""
