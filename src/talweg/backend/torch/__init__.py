"""The PyTorch back end; see `protocol.Backend`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import keras
import torch

from talweg.backend import uncompiled
from talweg.backend.protocol import FindRenewal, Function, Tensor, Variable
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch import devices, fusion, lookups, replicas, rows
from talweg.backend.torch import joining as joining
from talweg.backend.torch import kernels as kernels
from talweg.backend.torch import processes as processes

_SWAPPED_AT_ONCE = 2**22  # bytes

absolute = torch.abs
copy = torch.clone
cos = torch.cos
exp = torch.exp
expm1 = torch.expm1
floor = torch.floor
isfinite = torch.isfinite
log1p = torch.log1p
sign = torch.sign
sqrt = torch.sqrt
tanh = torch.tanh
argsort = torch.argsort
einsum = precise_einsum = torch.einsum
qr = devices.anywhere(torch.linalg.qr)
_eigh = devices.anywhere(torch.linalg.eigh)
_thin_svd = devices.anywhere(partial(torch.linalg.svd, full_matrices=False))
zeros_like = torch.zeros_like
reshape = torch.reshape
lerp = blend = torch.lerp
stack = torch.stack
maximum = torch.clamp_min
minimum = torch.clamp_max
where = torch.where

known_values = devices.known_values
placed = devices.placed
constant = devices.constant
unusual_places = devices.unusual_places
on_device_of = devices.on_device_of
start_counter = devices.start_counter
read_counter = devices.read_counter
write_counter = devices.write_counter
has_static_shapes = rows.has_static_shapes
nonzero_rows = rows.nonzero_rows
sparse_parts = rows.sparse_parts
scaled = rows.scaled
traced_parts = rows.traced_parts
merge_rows = rows.merge_rows
touched_parts = rows.touched_parts
densify = rows.densify
read_rows = rows.read_rows
write_rows = rows.write_rows
integer_rows_dtype = rows.integer_rows_dtype
why_dense = lookups.why_dense
is_only_looked_up = lookups.is_only_looked_up
table_sized_work = rows.table_sized_work
lookup = lookups.lookup
expect_rows = lookups.expect_rows
fuse = fusion.fuse
can_fuse_now = fusion.can_fuse_now
share_rows = replicas.share_rows
share_copies = replicas.share_copies

_LONGEST_SUM = 2**18  # on the host, the norm of 2**25 entries in one piece is 0.2% too small


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, keras.Variable):
        value = value.value
    if isinstance(value, int | float):
        # Before 3.16, Keras would copy it over from the host, and so wait for the device.
        default = keras.config.floatx() if isinstance(value, float) else "int32"
        wanted = dtype or ("bool" if isinstance(value, bool) else default)
        device = devices.keras_device()
        return torch.full((), value, dtype=getattr(torch, wanted), device=device)
    if not isinstance(value, torch.Tensor):
        return keras.ops.convert_to_tensor(value, dtype)
    if value.layout != torch.strided:
        value = value.to_dense()
    return value if dtype is None else value.to(getattr(torch, dtype))


def cast_like(value: Tensor, other: Tensor) -> Tensor:
    return value.to(other.dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return x.view(getattr(torch, dtype))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.index_select(axis, indices)


def unstack(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    return list(x.unbind(axis))


def eigh(matrix: Tensor, /) -> tuple[Tensor, Tensor]:
    # In float32 it gives NaN, or raises, for some matrices of low rank with many rows of zeros.
    wide = (matrix.cpu() if matrix.is_mps else matrix).double()  # MPS has no float64
    values, vectors = (part.to(matrix.dtype).to(matrix.device) for part in _eigh(wide))
    return values, vectors


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = _thin_svd(matrix)
    return left, values, right.T


def choose(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return then() if condition else otherwise()


def all_finite(x: Tensor) -> Tensor:
    return x.isfinite().all()


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    if axes is None:
        return x.sum()
    return x.sum(tuple(axes), keepdim=keepdims) if axes else x


def join_small(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors


def norm(tensors: Sequence[Tensor], dtype: str, times: float) -> Tensor:
    wanted, pieces = getattr(torch, dtype), []
    for x in tensors:
        x = x if x.dtype is wanted else x.to(wanted)
        if x.numel() > _LONGEST_SUM and type(x) is torch.Tensor and x.is_cpu:
            pieces += x.reshape(-1).split(_LONGEST_SUM)
        else:
            pieces.append(x)
    shrunk = pieces if times == 1 else torch._foreach_mul(pieces, times)
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(shrunk)))


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(axis)


def host_bytes(x: Tensor) -> Any:
    x = x.to_local() if hasattr(x, "placements") else x  # a replicated `DTensor`
    return x.cpu().reshape(-1).view(torch.uint8).numpy()


def own_memory(variable: Variable, is_in_fit: bool) -> Any:
    x = variable.value
    if type(x) is not torch.nn.Parameter or not (devices.is_on_host(x) and x.is_contiguous()):
        return None
    torch.autograd.graph.increment_version(x)
    return host_bytes(x.detach()).view(variable.dtype).reshape(tuple(x.shape))


def has_value(variable: Variable) -> bool:
    return True


def was_restored(variables: Sequence[Variable]) -> bool:
    return False


def read(variable: Variable) -> Tensor:
    return variable.value.detach()


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def is_dense_like(gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
    return bool(
        type(gradient) is torch.Tensor
        and gradient.dtype is getattr(torch, dtype)
        and gradient.layout is torch.strided
        and gradient.shape == shape
    )


def is_tracing() -> bool:
    return False


is_within_step = is_tracing


def compiled_settings(find_renewal: FindRenewal) -> uncompiled.Settings:
    return uncompiled.Settings(tensor)


def branches_freely(condition: Tensor) -> bool:
    return devices.is_on_host(condition)


def should_branch(variable: Variable) -> bool:
    return False


def run_if(condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]) -> None:
    if condition:
        action()


def after(tensors: Sequence[Tensor], value: Tensor) -> Tensor:
    return value


def exchange_if(
    condition: Tensor, pairs: Iterable[tuple[Variable, Variable]], readers: Sequence[Tensor] = ()
) -> None:
    if not condition:
        return
    for first, second in pairs:
        a, b = first.value, second.value
        is_large = type(a) is type(b) is torch.nn.Parameter and a.nbytes > _SWAPPED_AT_ONCE
        if is_large and a.dtype == b.dtype and current_stateless_scope() is None:
            _exchange_in_pieces(a.detach(), b.detach())
        else:
            held = copy(read(first))
            write(first, read(second))
            write(second, held)


def _exchange_in_pieces(first: Tensor, second: Tensor) -> None:
    """Each keeps its memory, of which users, DDP and CUDA graphs may have views."""
    rows = max(_SWAPPED_AT_ONCE * len(first) // first.nbytes, 1)
    for a, b in zip(first.split(rows), second.split(rows), strict=True):
        held = a.clone()
        a.copy_(b)
        b.copy_(held)


def summed_replicas() -> int:
    return 1


def separate_replicas() -> int:
    return processes.count(None)


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    action(gradients)


in_replicas = across_replicas


def can_raise() -> bool:
    return True


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if condition:
        raise error


def call_if(condition: Tensor, action: Callable[[], None]) -> None:
    if condition:
        action()


def may_train() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def as_update(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(torch.no_grad()(function)))


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    return nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    return nullcontext()
