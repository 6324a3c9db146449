"""Row-sparse gradients for lookups that were made by torch's own operations, as Keras's are.

Their backward pass would build a gradient as large as the table. So once the loss is known, each
gets a hook that takes the upstream rows away from it, and adds them to the table's `grad`.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from talweg.backend.protocol import CAST_WHOLE, OTHER_USE, Tensor
from talweg.backend.torch import replicas
from talweg.backend.torch.rows import sparse_gradient

_NO_PADDING = (-1, 2**64 - 1)
_ID_DTYPES = (torch.int32, torch.int64)  # any other index is a mask
_OTHER_USES = {
    "ToCopyBackward0": CAST_WHOLE,
    "CompiledFunctionBackward": "`torch.compile` hides its lookups. Use "
    "`talweg.layers.SparseEmbedding`, or compile the model with `jit_compile=False`.",
}
_IS_HOOKED = "it has a gradient hook, or DDP sends it whole. Use `talweg.layers.SparseEmbedding`."
_NOT_BY_BACKWARD = (
    "`torch.autograd.grad` gives the stock layer a dense gradient. Use "
    "`talweg.layers.SparseEmbedding`, or call `backward()`."
)


def divert_lookups(loss: Tensor, tables: Mapping[int, Tensor], own: type) -> dict[int, str]:
    """`tables` are by their `id`s, and `own` is the node that is sparse by itself.

    Returns:
        For the tables whose gradient will be dense, why. It is complete after the backward pass.
    """
    reasons: dict[int, str] = {}
    uses = list(_uses(loss, tables))
    with_own = {id(accumulator.variable) for node, accumulator in uses if isinstance(node, own)}
    for node, accumulator in uses:
        table = accumulator.variable
        if isinstance(node, own):
            continue
        if (lookup := _lookup_of(node, len(table))) is None:
            is_in_our_layer = id(table) in with_own  # whose lookups the compiler does not hide
            named = None if is_in_our_layer else _OTHER_USES.get(node.name())
            reasons[id(table)] = named or OTHER_USE
        elif _has_other_hooks(table):
            reasons[id(table)] = _IS_HOOKED
        else:
            node.register_prehook(partial(_take_rows, accumulator, *lookup, reasons))
    return reasons


def _uses(loss: Tensor, tables: Mapping[int, Tensor]) -> Iterator[tuple[Any, Any]]:
    """Each node of the graph that passes a gradient to a table, with that table's own node."""
    root = getattr(loss, "grad_fn", None)
    pending, seen = [] if root is None else [root], {None}
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            if id(getattr(source, "variable", None)) in tables:
                yield node, source
            elif source not in seen:
                seen.add(source)
                pending.append(source)


def _lookup_of(node: Any, row_count: int) -> tuple[Tensor, int | None] | None:
    """Its ids, and the one among them that is padding, and so gets no gradient."""
    name = node.name()
    if name == "IndexSelectBackward0" and node._saved_dim == 0:
        return node._saved_index, None
    if name == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq:
        padding = node._saved_padding_idx
        return node._saved_indices, None if padding in _NO_PADDING else padding
    if name == "IndexBackward0":
        ids, *others = node._saved_indices
        if ids is not None and ids.dtype in _ID_DTYPES and all(x is None for x in others):
            return torch.where(ids < 0, ids + row_count, ids), None
    return None


def _has_other_hooks(table: Tensor) -> bool:
    """They would be passed over."""
    hooks = len(table._backward_hooks or ()) + len(table._post_accumulate_grad_hooks or ())
    return not replicas.may_be_sparse(table) or hooks > replicas.has_hook(table)


def _take_rows(
    accumulator: Any, ids: Tensor, padding: int | None, reasons: dict[int, str], upstream: Any
) -> Any:
    table = accumulator.variable
    if upstream[0] is None:
        return None
    if not _writes_grad(accumulator):
        reasons[id(table)] = _NOT_BY_BACKWARD
        return None
    rows = upstream[0].reshape(ids.numel(), *table.shape[1:])
    if padding is not None:
        rows = rows.masked_fill(ids.reshape(-1, 1) == padding, 0)
    gradient = replicas.shared(table, sparse_gradient(ids.to(rows.device), rows, table.shape))
    # The upstream rows may be another tensor's gradient too, and users change a `grad` in place.
    table.grad = gradient.clone() if table.grad is None else table.grad + gradient
    return (None,)


def _writes_grad(accumulator: Any) -> bool:
    """Whether this is a plain `backward()`, which ends in the table's `grad`."""
    try:
        return not torch.is_grad_enabled() and bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # its way to say that `torch.autograd.grad` is running
        return False
