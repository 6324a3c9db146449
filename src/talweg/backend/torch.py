"""The PyTorch back end; see `protocol.Backend`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import keras
import numpy as np
import torch

from talweg.backend import torch_fusion, torch_lookup, torch_replicas
from talweg.backend.protocol import KERAS_LOSS_SCALER_CURE, Function, IdsAndValues, Tensor, Variable
from talweg.backend.scopes import current_stateless_scope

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
einsum = torch.einsum
eigh = torch.linalg.eigh
qr = torch.linalg.qr
zeros_like = torch.zeros_like
reshape = torch.reshape
lerp = blend = torch.lerp
maximum = torch.clamp_min
minimum = torch.clamp_max
where = torch.where

lookup = torch_lookup.lookup
expect_rows = torch_lookup.expect_rows
fuse = torch_fusion.fuse
can_fuse_now = torch_fusion.can_fuse_now
share_rows = torch_replicas.share_rows
is_chief = torch_replicas.is_chief
wait_for_workers = torch_replicas.wait_for_workers

DENSE_GRADIENT_CURE = (
    "Use `talweg.layers.SparseEmbedding`, for lookups only (no regularizer, no tied weights). "
    "In a loop of your own, call `optimizer.scale_loss(loss).backward()`. " + KERAS_LOSS_SCALER_CURE
)


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, keras.Variable):
        value = value.value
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


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left, values, right.T


def choose(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return then() if condition else otherwise()


def all_finite(x: Tensor) -> Tensor:
    return x.isfinite().all()


def total(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    if axes is None:
        return x.sum()
    return x.sum(tuple(axes), keepdim=keepdims) if axes else x


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(axis)


def nonzero_rows(x: Tensor) -> Tensor:
    if x.ndim == 1:
        return x != 0
    # Faster than `any`, and without a temporary as large as `x`.
    x = x.flatten(1)
    return (x.amax(1) != 0) | (x.amin(1) != 0)


def concrete(x: Any) -> np.ndarray[Any, Any] | None:
    return np.asarray(x.detach().cpu() if isinstance(x, torch.Tensor) else x)


def host_bytes(x: Tensor) -> Any:
    return x.cpu().reshape(-1).view(torch.uint8).numpy()


def has_value(variable: Variable) -> bool:
    return True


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


def has_static_shapes() -> bool:
    return False


def sparse_parts(gradient: Any) -> IdsAndValues | None:
    if not isinstance(gradient, torch.Tensor) or gradient.layout == torch.strided:
        return None
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        gradient = gradient.to_dense().to_sparse(1)
    # The public `indices()` and `values()` insist on merging first, in the gradient's dtype.
    return gradient._indices()[0], gradient._values()


def scaled(gradient: Any, factor: Tensor) -> Any:
    return gradient * factor


def traced_parts(gradient: Tensor) -> IdsAndValues | None:
    return None


def merge_rows(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    # Ids are always concrete here, so the engine has already checked their range.
    distinct, position = _unique(ids.long())
    sums = values.new_zeros((len(distinct), *values.shape[1:])).index_add_(0, position, values)
    touched = nonzero_rows(sums)
    return (distinct, sums) if touched.all() else (distinct[touched], sums[touched])


def _unique(ids: Tensor) -> tuple[Tensor, Tensor]:
    # NumPy's vectorized sort takes half the time of torch's.
    unique = np.unique if ids.is_cpu else torch.unique
    distinct, position = unique(ids, return_inverse=True)
    return torch.as_tensor(distinct), torch.as_tensor(position)


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    ids = nonzero_rows(gradient).nonzero()[:, 0]
    return ids, gradient.index_select(0, ids)


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    return values.new_zeros((row_count, *values.shape[1:])).index_copy_(0, ids, values)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return read(variable).index_select(0, ids)


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    table = read(variable)
    ids, values = ids.long(), values.to(table.dtype)
    if current_stateless_scope() is not None:
        variable.assign(table.index_copy(0, ids, values))
    elif _has_wide_rows(table) and _has_wide_rows(values):
        # `index_copy_` moves one element at a time, so give it the widest there is.
        table.view(torch.complex128).index_copy_(0, ids, values.view(torch.complex128))
    else:
        table.index_copy_(0, ids, values)


def _has_wide_rows(x: Tensor) -> bool:
    if not (x.is_cpu and x.ndim == 2 and len(x) > 1 and x.is_contiguous()):
        return False
    return bool(x.shape[1] * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0)


def table_sized_work(table: Variable) -> str | None:
    return None


def run_if(condition: Tensor, action: Callable[[], None], variables: Sequence[Variable]) -> None:
    if condition:
        action()


def after(tensors: Sequence[Tensor], value: Tensor) -> Tensor:
    return value


def exchange_if(condition: Tensor, pairs: Iterable[tuple[Variable, Variable]]) -> None:
    for first, second in pairs if condition else ():
        held = copy(read(first))
        write(first, read(second))
        write(second, held)


def summed_replicas() -> int:
    return 1


def across_replicas(action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    action(gradients)


in_replicas = across_replicas


def can_raise() -> bool:
    return True


def raise_if(condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
    if condition:
        raise error


def as_update(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(torch.no_grad()(function)))


def constants_in(dtype: str) -> AbstractContextManager[Any]:
    return nullcontext()


def eagerly() -> AbstractContextManager[Any]:
    return nullcontext()
