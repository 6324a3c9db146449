"""Treating the rows of several like tables as those of one; see `protocol.TableJoiner`.

The tables lie end to end in one range of ids, each followed by the id of its padding.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np
import torch

from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch import devices, rows

_MOST_ON_HOST = 2**16  # entries of one table's gradient; more are quicker alone, in the CPU's cache


def _gains_by_joining(values: Tensor) -> bool:
    return not devices.is_on_host(values) or values.numel() <= _MOST_ON_HOST


def _repeated(numbers: Sequence[int], lengths: list[int], device: torch.device) -> Tensor:
    """The numbers reach a device as arguments of a kernel, since an upload would be a wait."""
    result = torch.zeros(sum(lengths), dtype=torch.int64, device=device)
    torch._foreach_add_(result.split(lengths), list(numbers))
    return result


def merge(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
    alike = defaultdict[Hashable, list[int]](list)
    for place, (_, values) in enumerate(gradients):
        kind = values.shape[1:], values.dtype, values.device
        alike[kind if _gains_by_joining(values) else place].append(place)
    merged: dict[int, IdsAndValues] = {}
    for places in alike.values():
        own = _merge_alike([gradients[i] for i in places], [row_counts[i] for i in places])
        merged.update(zip(places, own, strict=True))
    return [merged[place] for place in range(len(gradients))]


def _merge_alike(gradients: list[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
    if len(gradients) == 1:
        return [rows.merge_rows(*gradients[0], row_counts[0])]
    ids = torch.cat([each.long() for each, _ in gradients])
    values, lengths = torch.cat([each for _, each in gradients]), [len(x) for x, _ in gradients]
    *starts, end = accumulate((count + 1 for count in row_counts), initial=0)
    offsets = _repeated(starts, lengths, ids.device)
    if devices.is_on_host(values):
        ids, sums = rows.merge_rows(ids + offsets, values, end)
        lengths = np.diff(np.searchsorted(ids.numpy(), [*starts, end])).tolist()
        ids = ids - _repeated(starts, lengths, ids.device)
    else:  # where a table's rows keep their places among the others, as they are sorted
        limits = _repeated(row_counts, lengths, ids.device)
        in_range = (ids >= 0) & (ids < limits)
        values = torch.where(in_range.reshape(-1, *(1,) * (values.ndim - 1)), values, 0)
        ids, sums = rows.merge_rows(torch.where(in_range, ids, limits) + offsets, values, end)
        ids = torch.minimum(ids - offsets, limits)
    return list(zip(ids.split(lengths), sums.split(lengths), strict=True))


def kind_of(table: Variable, values: Tensor) -> Hashable | None:
    is_plain = type(table.value) is torch.nn.Parameter and current_stateless_scope() is None
    return table.value.device if is_plain and _gains_by_joining(values) else None


class _OnHost:
    def __init__(self, gradients: Sequence[IdsAndValues]) -> None:
        self._lengths = [len(ids) for ids, _ in gradients]
        self.ids = torch.cat([ids.long() for ids, _ in gradients])
        self.gradient = torch.cat([values for _, values in gradients])
        self._own_ids = self.ids.split(self._lengths)

    def read(self, column: Sequence[Variable]) -> Tensor:
        tables = [variable.value.detach() for variable in column]
        joined = tables[0].new_empty((len(self.ids), *tables[0].shape[1:]))
        for table, ids, room in zip(
            tables, self._own_ids, joined.split(self._lengths), strict=True
        ):
            torch.index_select(table, 0, ids, out=room)
        return joined

    def write(self, column: Sequence[Variable], values: Tensor, old: Tensor) -> None:
        parts = values.to(old.dtype).split(self._lengths)
        for variable, ids, part in zip(column, self._own_ids, parts, strict=True):
            rows.copy_rows(variable.value.detach(), ids, part)

    def for_each_row(self, of_tables: Tensor) -> Tensor:
        tables = _repeated(range(len(self._lengths)), self._lengths, self.ids.device)
        return of_tables.index_select(0, tables)


class _WithPadding(_OnHost):
    """torch cannot drop a write. So padding writes its table's last row, with that row's value."""

    def __init__(self, gradients: Sequence[IdsAndValues], row_counts: list[int]) -> None:
        super().__init__(gradients)
        ids, lengths = self.ids, self._lengths
        last = _repeated([count - 1 for count in row_counts], lengths, ids.device)
        tables = _repeated(range(len(lengths)), lengths, ids.device)
        places = torch.arange(len(ids), device=ids.device)
        # For each table, the place that has a real update of its last row, if any has.
        writers = ids.new_full((len(lengths),), -1)
        writers.scatter_reduce_(0, tables, torch.where(ids == last, places, -1), "amax")
        self._sources = torch.where(ids > last, writers.index_select(0, tables), places)
        self._is_new, self._sources = self._sources >= 0, self._sources.clamp_min(0)
        self._own_ids = torch.minimum(ids, last).split(lengths)

    def write(self, column: Sequence[Variable], values: Tensor, old: Tensor) -> None:
        is_new = self._is_new.reshape(-1, *(1,) * (old.ndim - 1))
        new = values.to(old.dtype).index_select(0, self._sources)
        super().write(column, torch.where(is_new, new, old), old)


def join(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> _OnHost:
    is_on_host = devices.is_on_host(gradients[0][1])
    return _OnHost(gradients) if is_on_host else _WithPadding(gradients, row_counts)
