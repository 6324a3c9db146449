"""Exchanging touched rows between the processes of `DistributedDataParallel`.

DDP takes sparse gradients only from torch's own embedding modules, and would send any other table
whole. So when it wraps a model, the lazy tables are taken off its list and get a hook of their own.
"""

import gc
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.weak import WeakTensorKeyDictionary

from talweg.backend.protocol import Tensor, Variable
from talweg.backend.torch.processes import is_distributed

_wanted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_exchanges = WeakTensorKeyDictionary()
_copies = WeakTensorKeyDictionary()


def has_hook(table: Tensor) -> bool:
    return id(table) in _hooked


def may_be_sparse(table: Tensor) -> bool:
    return not is_distributed() or has_hook(table)


def shared(table: Tensor, gradient: Tensor) -> Tensor:
    """What the table's hook would make of a gradient that goes past it."""
    return _exchanges[table].averaged(gradient) if has_hook(table) else gradient


def share_rows(tables: Sequence[Variable]) -> None:
    if tables and is_distributed():
        _watch_for_ddp()
        _wanted.update({id(table.value): table.value for table in tables})


def share_copies(weight: Variable, copies: Sequence[Variable]) -> None:
    if is_distributed():
        _watch_for_ddp()
        _copies.setdefault(weight.value, []).extend(weakref.ref(copy.value) for copy in copies)


@cache
def _watch_for_ddp() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_when_wrapped)


def _when_wrapped(ddp: Any, name: str, model: Any) -> None:
    if name == "module" and isinstance(ddp, torch.nn.parallel.DistributedDataParallel):
        _take_over_tables(ddp, model)
        _broadcast_copies(model, ddp.process_group)


def _broadcast_copies(model: Any, group: Any) -> None:
    gc.collect()  # or a dropped optimizer's copies might be gone in one process, but not in all
    for weight in model.parameters():
        for reference in _copies.get(weight, ()):
            if (copy := reference()) is not None:
                distributed.broadcast(copy.detach(), group=group, group_src=0)


def _take_over_tables(ddp: Any, model: Any) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    taken = {id(parameter) for parameter in trained if id(parameter) in _wanted}
    if taken and len(taken) == len(trained):  # DDP refuses to have nothing to do
        taken.remove(id(min(trained, key=torch.numel)))
    for path, table in model.named_parameters(remove_duplicate=False):
        if id(table) in taken:
            ddp.parameters_to_ignore.add(path)
            if id(table) not in _hooked:
                _hooked[id(table)], _exchanges[table] = table, _Exchange(ddp.process_group)
                distributed.broadcast(table.detach(), group=ddp.process_group, group_src=0)
                table.register_hook(_exchanges[table].averaged)


class _Exchange:
    """Averages one table's gradient over the processes, mostly in a single collective."""

    def __init__(self, group: Any) -> None:
        self._group, self._world = group, distributed.get_world_size(group)
        self._room = 0  # the most rows that a process had last time

    def averaged(self, gradient: Tensor | None) -> Tensor:
        if gradient is None:  # `shared` has had it
            return None
        if not gradient.is_sparse:
            gradient = gradient / self._world
            distributed.all_reduce(gradient, group=self._group)
            return gradient
        own = gradient._indices()[0], gradient._values() / self._world
        counts, ids, values = self._gathered(*own)
        is_cut_short, self._room = max(counts) > self._room, max(counts)
        if is_cut_short:
            counts, ids, values = self._gathered(*own)
        ids, values = torch.cat(ids), torch.cat(values)
        return torch.sparse_coo_tensor(ids[None], values, gradient.shape, check_invariants=False)

    def _gathered(self, ids: Tensor, values: Tensor) -> tuple[list[int], list[Any], list[Any]]:
        """Each process's count, and as many of its ids and rows as there is room for."""
        room, row = self._room, values.shape[1:]
        values_size = room * row.numel() * values.itemsize
        sent = ids.new_zeros(1 + room + -(-values_size // ids.itemsize))

        def rows_in(message: Tensor) -> Tensor:
            return message[1 + room :].view(values.dtype)[: room * row.numel()].view(room, *row)

        length = min(len(ids), room)
        sent[0], sent[1 : 1 + length], rows_in(sent)[:length] = len(ids), ids[:room], values[:room]
        received = sent.new_empty((self._world, len(sent)))
        distributed.all_gather(list(received), sent, group=self._group)
        counts = received[:, 0].tolist()
        parts = list(zip(received, counts, strict=True))
        return counts, [x[1 : 1 + n] for x, n in parts], [rows_in(x)[:n] for x, n in parts]
