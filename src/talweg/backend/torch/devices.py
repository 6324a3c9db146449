"""Working on an accelerator without waiting for it.

Reading a device's tensor on the host stalls until the device has caught up, and so does a copy from
the host to the device. So numbers reach the device as arguments of a kernel, and the counters that
decide what a step runs have a copy on the host.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import keras
import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from talweg.backend.protocol import Tensor, Variable
from talweg.backend.scopes import current_stateless_scope

# For a counter's tensor, a version of it and its value then. Any write in place raises the version.
_counts = WeakTensorKeyDictionary()


def is_on_host(x: Tensor) -> bool:
    return bool(x.is_cpu)


def keras_device() -> Any:
    """Where Keras puts new tensors."""
    return keras.ops.empty((), "float32").device


def placed(x: Tensor, beside: Variable | None = None) -> Tensor:
    if not isinstance(x, torch.Tensor):
        return x
    device = keras_device() if beside is None else beside.value.device
    if x.device == device:
        return x
    if x.is_cpu and x.ndim == 0 and not x.requires_grad:
        return torch.full((), x.item(), dtype=x.dtype, device=device)
    return x.to(device)


def constant(values: tuple[float, ...], dtype: str) -> Tensor:
    return _uploaded(values, dtype, keras_device())


@lru_cache(maxsize=256)
def _uploaded(values: tuple[float, ...], dtype: str, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype), device=device)


def unusual_places(gradients: Sequence[Any], beside: Variable) -> Iterable[int]:
    device, plain, dense = beside.value.device, torch.Tensor, torch.strided
    return [
        place
        for place, x in enumerate(gradients)
        if type(x) is not plain or x.layout is not dense or x.device != device
    ]


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    scope: AbstractContextManager[Any] = keras.device(str(x.device))
    return scope


def start_counter(variable: Variable) -> None:
    _remember(variable.value, 0)


def _remember(counter: Tensor, count: int) -> None:
    if not (is_on_host(counter) or counter.is_inference()):  # the latter has no version
        _counts[counter] = counter._version, count


def read_counter(variable: Variable) -> Tensor:
    counter = variable.value
    if is_on_host(counter):
        return counter.detach().clone()
    version, count = _counts.get(counter, (None, None))
    if version is None or version != counter._version:
        count = counter.item()
        _remember(counter, count)
    return torch.tensor(count, dtype=counter.dtype, device="cpu")


def write_counter(variable: Variable, count: Tensor) -> None:
    variable.assign(placed(count, variable))
    if count.is_cpu and not is_on_host(variable.value) and current_stateless_scope() is None:
        _remember(variable.value, int(count))


def known_values(arrays: Sequence[Any]) -> list[np.ndarray[Any, Any] | None]:
    """Those that are on a device come over in one copy."""
    is_remote = [isinstance(x, torch.Tensor) and not is_on_host(x) for x in arrays]
    remote = [x.reshape(-1) for x, flag in zip(arrays, is_remote, strict=True) if flag]
    fetched = iter(())
    if remote:
        joined = torch.cat([x.to(remote[0].device, torch.int64) for x in remote])
        fetched = iter(joined.cpu().split([len(x) for x in remote]))
    return [
        np.asarray(next(fetched) if flag else x) for x, flag in zip(arrays, is_remote, strict=True)
    ]


def anywhere(decompose: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Have a matrix decomposition run on the host for a device that lacks it, as Apple's do."""

    def run(matrix: Tensor) -> tuple[Tensor, ...]:
        try:
            return tuple(decompose(matrix))
        except NotImplementedError:
            return tuple(part.to(matrix.device) for part in decompose(matrix.cpu()))

    return run
