"""Exchanging touched rows between the processes of `DistributedDataParallel`.

DDP takes sparse gradients only from torch's own embedding modules, and would send any other table
whole. So when it wraps a model, the lazy tables are taken off its list and get a hook of their own.
"""

import gc
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.weak import WeakTensorKeyDictionary

from talweg.backend.protocol import Tensor, Variable
from talweg.backend.torch.processes import is_distributed

_wanted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_groups = WeakTensorKeyDictionary()
_copies = WeakTensorKeyDictionary()


def has_hook(table: Tensor) -> bool:
    return id(table) in _hooked


def may_be_sparse(table: Tensor) -> bool:
    return not is_distributed() or has_hook(table)


def shared(table: Tensor, gradient: Tensor) -> Tensor:
    """What the table's hook would make of a gradient that goes past it."""
    return _averaged(_groups[table], gradient) if has_hook(table) else gradient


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
                _hooked[id(table)], _groups[table] = table, ddp.process_group
                distributed.broadcast(table.detach(), group=ddp.process_group, group_src=0)
                table.register_hook(partial(_averaged, ddp.process_group))


def _averaged(group: Any, gradient: Tensor | None) -> Tensor:
    if gradient is None:  # `shared` has had it
        return None
    world = distributed.get_world_size(group)
    if not gradient.is_sparse:
        gradient = gradient / world
        distributed.all_reduce(gradient, group=group)
        return gradient
    ids, values = gradient._indices()[0], gradient._values() / world
    counts = _gathered(ids.new_full((1,), len(ids)), [1] * world, group).tolist()
    ids, values = (_gathered(part, counts, group) for part in (ids, values))
    return torch.sparse_coo_tensor(ids[None], values, gradient.shape, check_invariants=False)


def _gathered(part: Tensor, counts: list[int], group: Any) -> Tensor:
    """Every process's part, end to end. They are sent at one length."""
    padded = part.new_zeros((max(counts), *part.shape[1:]))
    padded[: len(part)] = part
    received = [torch.empty_like(padded) for _ in counts]
    distributed.all_gather(received, padded, group=group)
    return torch.cat([piece[:count] for piece, count in zip(received, counts, strict=True)])
