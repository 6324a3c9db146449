"""Row-sparse gradients on torch.

On the host, merged rows are as many as were touched. On a device, that number would have to be
waited for, table after table, so there shapes are static and the rest is padding.
"""

from typing import Any

import numpy as np
import torch

from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch import devices


def has_static_shapes(variable: Variable) -> bool:
    return not devices.is_on_host(variable.value)


def nonzero_rows(x: Tensor) -> Tensor:
    if x.ndim == 1:
        return x != 0
    # Faster than `any`, and without a temporary as large as `x`.
    x = x.flatten(1)
    return (x.amax(1) != 0) | (x.amin(1) != 0)


def sparse_parts(gradient: Any) -> IdsAndValues | None:
    if not isinstance(gradient, torch.Tensor) or gradient.layout == torch.strided:
        return None
    if not gradient.is_sparse or len(gradient._indices()) != 1:
        gradient = gradient.to_dense().to_sparse(1)
    # The public `indices()` and `values()` insist on merging first, in the gradient's dtype.
    return gradient._indices()[0], gradient._values()


def sparse_gradient(ids: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Unchecked. For `sparse_coo_tensor(check_invariants=False)`, torch 2.11 warns about that."""
    return torch.ops.aten._sparse_coo_tensor_unsafe.default(
        ids.reshape(1, -1).long(), values, shape, dtype=values.dtype, device=values.device
    )


def scaled(gradient: Any, factor: Tensor) -> Any:
    return gradient * factor


def traced_parts(gradient: Tensor) -> IdsAndValues | None:
    return None


def merge_rows(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    if not devices.is_on_host(values):
        return _merge_with_padding(ids.long(), values, row_count)
    # Ids are always known here, so the engine has already checked their range.
    # NumPy's vectorized sort takes half the time of torch's.
    distinct, position = map(torch.from_numpy, np.unique(ids.long(), return_inverse=True))
    sums = values.new_zeros((len(distinct), *values.shape[1:])).index_add_(0, position, values)
    touched = nonzero_rows(sums)
    return (distinct, sums) if touched.all() else (distinct[touched], sums[touched])


def _merge_with_padding(ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
    in_range = (ids >= 0) & (ids < row_count)
    ids = torch.where(in_range, ids, row_count)
    ordered = ids.sort().values
    # Equal ids all land on their first place in the order, and leave the other places zero.
    position = torch.where(in_range, torch.searchsorted(ordered, ids), len(ids))
    sums = values.new_zeros((len(ids) + 1, *values.shape[1:])).index_add_(0, position, values)[:-1]
    return torch.where(nonzero_rows(sums), ordered, row_count), sums


def touched_parts(gradient: Tensor) -> IdsAndValues | None:
    if not devices.is_on_host(gradient):
        return None
    ids = nonzero_rows(gradient).nonzero()[:, 0]
    return ids, gradient.index_select(0, ids)


def densify(ids: Tensor, values: Tensor, row_count: int) -> Tensor:
    with_row_for_padding = values.new_zeros((row_count + 1, *values.shape[1:]))
    return with_row_for_padding.index_copy_(0, ids, values)[:-1]


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    table = variable.value.detach()
    if not devices.is_on_host(table):
        ids = ids.clamp_max(len(table) - 1)
    return table.index_select(0, ids)


def write_rows(variable: Variable, ids: Tensor, values: Tensor) -> None:
    table = variable.value.detach()
    ids, values = ids.long(), values.to(table.dtype)
    if len(ids) and not devices.is_on_host(table):
        ids, values = _with_harmless_padding(table, ids, values)
    if current_stateless_scope() is not None:
        variable.assign(table.index_copy(0, ids, values))
    else:
        copy_rows(table, ids, values)


def copy_rows(table: Tensor, ids: Tensor, values: Tensor) -> None:
    if _has_wide_rows(table) and _has_wide_rows(values):
        # `index_copy_` moves one element at a time, so give it the widest there is.
        table, values = table.view(torch.complex128), values.view(torch.complex128)
    table.index_copy_(0, ids, values)


def integer_rows_dtype(dtype: str, stand_in: str) -> str:
    return dtype


def _with_harmless_padding(table: Tensor, ids: Tensor, values: Tensor) -> IdsAndValues:
    """torch cannot drop a write, so padding repeats a real one, or rewrites the last row as is."""
    is_real = ids < len(table)
    any_real, first_real = is_real.max(0)
    sources = torch.where(is_real, torch.arange(len(ids), device=ids.device), first_real)
    return (
        ids.index_select(0, sources).clamp_max(len(table) - 1),
        torch.where(any_real, values.index_select(0, sources), table[-1]),
    )


def _has_wide_rows(x: Tensor) -> bool:
    if not (x.is_cpu and x.ndim == 2 and len(x) > 1 and x.is_contiguous()):
        return False
    return bool(x.shape[1] * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0)


def table_sized_work(table: Variable, has_kernel: bool) -> str | None:
    return None
