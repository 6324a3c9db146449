"""Row kernels on the memory of torch's tensors; see `row_kernels.RowKernels`."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from talweg.backend import row_kernels
from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch import devices, openmp, translation
from talweg.backend.torch.addresses import layout_of
from talweg.kernels import library
from talweg.kernels.buffers import DTYPE_CODES, Buffer, buffer_of
from talweg.kernels.library import kernel_for, thread_count
from talweg.kernels.program import ADMIT, MEASURE, MERGE

translate = translation.translate
why_not_compiled = library.why_not_compiled

_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def why_not(tables: Sequence[Variable]) -> list[str | None]:
    if current_stateless_scope() is not None:
        return ["a stateless step may not write in place"] * len(tables)
    return [_why_not(table.value) for table in tables]


def _why_not(tensor: Tensor) -> str | None:
    if type(tensor) not in _PLAIN:
        return row_kernels.SHARDED
    if not devices.is_on_host(tensor):
        return row_kernels.NOT_ON_CPU
    return None if tensor.is_contiguous() else "its memory is not contiguous"


def _buffer(tensor: Tensor) -> Buffer[int]:
    """The kernel checks the dtype and the shape."""
    shape, is_contiguous = tensor.shape, tensor.is_contiguous()
    has_whole_rows = is_contiguous or tensor.stride()[1:] == (1,)
    if not (has_whole_rows and tensor.is_cpu and type(tensor) in _PLAIN):
        raise ValueError(
            "A row kernel needs a table's state in contiguous memory on the CPU. Pass "
            f"`jit_compile=False`. Received: strides {tensor.stride()} on {tensor.device}"
        )
    width = math.prod(shape[1:])
    stride = width if is_contiguous else tensor.stride(0)
    return Buffer(tensor.data_ptr(), _CODES.get(tensor.dtype, 0), shape[0], width, stride)


def _flattened(gradients: Sequence[IdsAndValues]) -> list[Tensor]:
    """Rows may lie apart, as those that are cut from a concatenation's gradient do."""
    tensors = []
    for ids, values in gradients:
        tensors.append((ids if ids.dtype is torch.int32 else ids.long()).contiguous())
        tensors.append(values if values.stride()[1:] == (1,) else values.contiguous())
    return tensors


class _Columns:
    """The tensors that a job writes. They are described anew only if one has been moved."""

    def __init__(self, job: row_kernels.RowJob) -> None:
        self.tensors = [variable.value for own in job.columns for variable in own]
        self.row_counts = [own[0].shape[0] for own in job.columns]
        self._seen_layout: list[list[Any]] = []

    def look(self) -> None:
        if (layout := layout_of(self.tensors, self.tensors)) != self._seen_layout:
            self.buffers = list(map(_buffer, self.tensors))
            self.storages = {tensor.untyped_storage().data_ptr() for tensor in self.tensors}
            self._seen_layout = layout


_columns_of: WeakKeyDictionary[row_kernels.RowJob, _Columns] = WeakKeyDictionary()


def update(
    job: row_kernels.RowJob,
    gradients: Sequence[IdsAndValues],
    numbers: Sequence[Tensor],
    are_merged: bool,
) -> None:
    columns = _columns_of.get(job) or _columns_of.setdefault(job, _Columns(job))
    columns.look()
    given = [
        tensor.clone() if tensor.untyped_storage().data_ptr() in columns.storages else tensor
        for tensor in _flattened(gradients)
    ]
    # Two tables in one piece of memory are safe from each other only in turn.
    lie_apart = len(columns.storages) == len(columns.tensors)
    threads = thread_count(torch.get_num_threads()) if lie_apart else 1
    settings = row_kernels.settings_for(threads, are_merged, columns.row_counts)
    scalars = torch.stack(list(numbers))
    shared = [buffer_of(settings), _buffer(scalars), buffer_of(job.constants)]
    buffers = [*shared, *map(_buffer, given), *columns.buffers]
    kernel_for(job.program).run(buffers, openmp.team_of(threads))
    torch.autograd.graph.increment_version(columns.tensors)  # so that autograd knows of the write


def merge(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
    threads = thread_count(torch.get_num_threads())
    inputs = row_kernels.merge_inputs(threads, row_counts)
    given = _flattened(gradients)
    counts = given[0].new_empty((len(gradients), 1), dtype=torch.int32)
    outputs = [
        (count.new_empty(ids.shape), values.new_empty(values.shape), count)
        for (ids, values), count in zip(gradients, counts, strict=True)
    ]
    tensors = [*given, *(tensor for own in outputs for tensor in own)]
    buffers = [*map(buffer_of, inputs), *map(_buffer, tensors)]
    kernel_for(MERGE).run(buffers, openmp.team_of(threads))
    return [
        (ids[:count].long(), sums[:count])
        for (ids, sums, _), (count,) in zip(outputs, counts.tolist(), strict=True)
    ]


def measure(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> Tensor:
    threads = thread_count(torch.get_num_threads())
    inputs = row_kernels.merge_inputs(threads, row_counts)
    given, results = _flattened(gradients), np.empty((len(gradients), 2), "float32")
    buffers = [*map(buffer_of, inputs), *map(_buffer, given), *map(buffer_of, results)]
    kernel_for(MEASURE).run(buffers, openmp.team_of(threads))
    return torch.from_numpy(results)


def admit(settings: Any, keys: Tensor, state: Sequence[Variable]) -> Tensor:
    given = [keys.contiguous(), rows := keys.new_empty(len(keys)), *(v.value for v in state)]
    kernel_for(ADMIT).run([buffer_of(settings), *map(_buffer, given)])
    return rows
