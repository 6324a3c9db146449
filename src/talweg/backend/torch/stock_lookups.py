"""Row-sparse gradients for lookups that were made by torch's own operations, as Keras's are.

Their backward pass would build a gradient as large as the table. So once the loss is known, each
gets a hook that takes the upstream rows away from it, and adds them to the table's `grad`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch

from talweg.backend.protocol import CAST_WHOLE, LARGE_TABLE_SIZE, OTHER_USE, Tensor
from talweg.backend.torch import replicas
from talweg.backend.torch.rows import sparse_gradient

_SparseBackward: TypeAlias = Callable[[Tensor], Tensor]
"""From the gradient of a lookup's result to the table's."""

_MAXIMUM = 2  # among the modes of `embedding_bag`
_SAVED_OF_BAGS = ("indices", "offsets", "result1", "result2", "result3")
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


def divert_lookups(
    loss: Tensor, tables: Mapping[int, Tensor], own: type
) -> tuple[dict[int, str], list[Tensor]]:
    """`tables` are by their `id`s, and `own` is the node that is sparse by itself.

    Returns:
        For the tables whose gradient will be dense, why, which is complete after the backward
        pass. And the other large weights that are only looked up.
    """
    reasons: dict[int, str] = {}
    uses, others, has_other_use = [], {}, set()
    for node, accumulator in _uses(loss):
        if id(weight := accumulator.variable) in tables:
            uses.append((node, accumulator))
        elif weight.numel() >= LARGE_TABLE_SIZE:
            others[id(weight)] = weight
            if not (isinstance(node, own) or _lookup_of(node, weight.shape)):
                has_other_use.add(id(weight))
    with_own = {id(accumulator.variable) for node, accumulator in uses if isinstance(node, own)}
    for node, accumulator in uses:
        table = accumulator.variable
        if isinstance(node, own):
            continue
        if (lookup := _lookup_of(node, table.shape)) is None:
            is_in_our_layer = id(table) in with_own  # whose lookups the compiler does not hide
            named = None if is_in_our_layer else _OTHER_USES.get(node.name())
            reasons[id(table)] = named or OTHER_USE
        elif _has_other_hooks(table):
            reasons[id(table)] = _IS_HOOKED
        else:
            node.register_prehook(partial(_take_rows, accumulator, lookup, reasons))
    return reasons, [weight for key, weight in others.items() if key not in has_other_use]


def _uses(loss: Tensor) -> Iterator[tuple[Any, Any]]:
    """Each node of the graph that passes a gradient to a weight, with that weight's own node."""
    root = getattr(loss, "grad_fn", None)
    pending, seen = [] if root is None else [root], {None}
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            source = _past_broadcast(node, source)
            if hasattr(source, "variable"):
                yield node, source
            elif source not in seen:
                seen.add(source)
                pending.append(source)


def _past_broadcast(node: Any, source: Any) -> Any:
    """`take_along_dim` broadcasts its input before it gathers, even to the shape that it has."""
    if type(source).__name__ == "ExpandBackward0" and node.name() == "GatherBackward0":
        return source.next_functions[0][0]
    return source


def _lookup_of(node: Any, shape: torch.Size) -> _SparseBackward | None:
    name = node.name()
    if name == "IndexSelectBackward0" and node._saved_dim == 0:
        return partial(_of_rows, node._saved_index, None, shape)
    if name == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq:
        return partial(_of_rows, node._saved_indices, _padding_of(node), shape)
    if name == "IndexBackward0":
        ids, *others = node._saved_indices
        if ids is not None and ids.dtype in _ID_DTYPES and all(x is None for x in others):
            return partial(_of_rows, torch.where(ids < 0, ids + shape[0], ids), None, shape)
    if name == "GatherBackward0" and len(shape) == 2 and node._saved_dim in (0, 2**64 - 2):
        ids = node._saved_index  # one for each entry
        if node._saved_self.shape == shape and ids.shape[1] == shape[1]:
            are_rows = ids.stride(1) == 0 or bool((ids == ids[:, :1]).all())
            return partial(_of_rows, ids[:, 0], None, shape) if are_rows else None
    return _bags_of(node, shape) if name == "EmbeddingBagBackward0" else None


def _padding_of(node: Any) -> int | None:
    return None if node._saved_padding_idx in _NO_PADDING else int(node._saved_padding_idx)


def _of_rows(ids: Tensor, padding: int | None, shape: torch.Size, upstream: Tensor) -> Tensor:
    rows = upstream.reshape(ids.numel(), *shape[1:])
    if padding is not None:
        rows = rows.masked_fill(ids.reshape(-1, 1) == padding, 0)
    return sparse_gradient(ids.to(rows.device), rows, shape)


def _bags_of(node: Any, shape: torch.Size) -> _SparseBackward | None:
    """Not if the ids' weights are trained too, as their gradient would be taken away with it."""
    weights, mode, padding = node._saved_per_sample_weights, node._saved_mode, _padding_of(node)
    are_trained = weights is not None and weights.requires_grad
    if are_trained or mode == _MAXIMUM or node._saved_scale_grad_by_freq:
        return None
    bags = [getattr(node, f"_saved_{name}") for name in _SAVED_OF_BAGS]
    options = shape[0], False, mode, True, weights, -1 if padding is None else padding
    return lambda upstream: torch.ops.aten._embedding_bag_backward(upstream, *bags, *options)


def _has_other_hooks(table: Tensor) -> bool:
    """They would be passed over."""
    hooks = len(table._backward_hooks or ()) + len(table._post_accumulate_grad_hooks or ())
    return not replicas.may_be_sparse(table) or hooks > replicas.has_hook(table)


def _take_rows(
    accumulator: Any, backward: _SparseBackward, reasons: dict[int, str], upstream: Any
) -> Any:
    table = accumulator.variable
    if upstream[0] is None:
        return None
    if not _writes_grad(accumulator):
        reasons[id(table)] = _NOT_BY_BACKWARD
        return None
    gradient = replicas.shared(table, backward(upstream[0]))
    # The upstream rows may be another tensor's gradient too, and users change a `grad` in place.
    table.grad = gradient.clone() if table.grad is None else table.grad + gradient
    return (None,) * len(upstream)


def _writes_grad(accumulator: Any) -> bool:
    """Whether this is a plain `backward()`, which ends in the table's `grad`."""
    try:
        return not torch.is_grad_enabled() and bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # its way to say that `torch.autograd.grad` is running
        return False
