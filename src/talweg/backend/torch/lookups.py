"""A lookup whose gradient is sparse only if a row-aware optimizer asks for it.

Sparse gradients crash several of Keras's optimizers, and a layer cannot see which one trains
it. But the optimizer that receives the gradients has its `scale_loss` called between the
forward and the backward pass. Ours mark the pending lookups of their tables there, so the
choice holds for one pass and cannot outlive a change of optimizer.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from talweg.backend.protocol import KERAS_LOSS_SCALER_CURE, Tensor, Variable
from talweg.backend.torch import devices
from talweg.backend.torch.replicas import may_be_sparse
from talweg.backend.torch.stock_lookups import divert_lookups

_sparse_backward = torch.ops.aten.embedding_sparse_backward.default
_NO_PADDING = -1


class _PendingLookup:
    """Kept alive by the autograd graph that it is part of."""

    def __init__(self, table: Variable) -> None:
        self.table = table
        self.sparse = False


_pending: weakref.WeakSet[_PendingLookup] = weakref.WeakSet()
_dense_uses = WeakTensorKeyDictionary()  # for each table, what `divert_lookups` last found
_only_looked_up = WeakTensorKeyDictionary()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, ids: Tensor, pending: _PendingLookup) -> Tensor:
        context.save_for_backward(ids)
        context.pending, context.shape = pending, weight.shape
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (ids,), (row_count, width) = context.saved_tensors, context.shape
        if context.pending.sparse:
            return _sparse_backward(upstream, ids, row_count, _NO_PADDING, False), None, None
        rows = upstream.reshape(ids.numel(), width)
        return rows.new_zeros(context.shape).index_add_(0, ids.reshape(-1), rows), None, None


def lookup(table: Variable, ids: Tensor) -> Tensor:
    # Inference stays one graph for `torch.compile` and `torch.export`.
    if not (torch.is_grad_enabled() and table.trainable) or torch.compiler.is_exporting():
        weight = keras.ops.convert_to_tensor(table)
        return torch.nn.functional.embedding(_from_start(ids, weight), weight)
    return _differentiable_lookup(table, ids)


@torch.compiler.disable  # sparse tensors crash the compiler
def _differentiable_lookup(table: Variable, ids: Tensor) -> Tensor:
    weight = table.value
    pending = _PendingLookup(table)
    _pending.add(pending)
    is_plain = isinstance(ids, torch.Tensor) and devices.is_on_host(weight) and ids.is_cpu
    if is_plain and ids.numel() and ids.min() >= 0:  # a third of the work of `_from_start`
        return _Lookup.apply(weight, ids.long(), pending)
    return _Lookup.apply(weight, _from_start(ids, weight), pending)


def _from_start(ids: Tensor, weight: Tensor) -> Tensor:
    """Not by Keras's `take`, which would cut a 64-bit id down to that of another row."""
    ids = torch.as_tensor(ids, device=weight.device).long()
    return torch.where(ids < 0, ids + weight.shape[0], ids)


@torch.compiler.disable
def expect_rows(tables: Sequence[Variable], loss: Tensor) -> None:
    if not tables:
        return
    tensors = {id(tensor): tensor for tensor in (table.value for table in tables)}
    expected = {id(table) for table in tables if may_be_sparse(table.value)}
    for pending in list(_pending):
        if id(pending.table) in expected:
            pending.sparse = True
    reasons, others = divert_lookups(loss, tensors, own=_Lookup._backward_cls)
    _only_looked_up.update((weight, True) for weight in others)
    for tensor in tensors.values():
        _dense_uses[tensor] = reasons


def is_only_looked_up(variable: Variable, gradient: Tensor) -> bool:
    return bool(_only_looked_up.pop(variable.value, False))


def why_dense(table: Variable, gradient: Tensor, may_have_scaler: bool) -> str:
    reasons = _dense_uses.pop(table.value, None)
    if reasons is not None:
        return str(reasons.get(id(table.value), "its gradient was made dense on its way here."))
    if may_have_scaler:
        return KERAS_LOSS_SCALER_CURE
    return (
        "its gradient is dense. Build the optimizer first, and call "
        "`optimizer.scale_loss(loss).backward()`, as `fit` does."
    )
