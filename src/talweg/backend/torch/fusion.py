"""Running an element-wise function over many variables at the speed of one fused kernel.

The function is compiled once for all lengths, or else run in blocks whose temporaries stay in the
cache. `flat` feeds it.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from talweg.backend.protocol import FusedJob, Runner, Tensor
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch.flat import FlatRunner

_BLOCK = 2**16  # elements
_WORTH_JOINING = 4  # variables
_WORTH_COMPILING = 2**20  # elements, from which some thousand steps repay the compiler's time
# Element-wise, but not tagged so.
_HARMLESS = {
    "_to_copy",
    "alias",
    "clone",
    "copy_",
    "detach",
    "full_like",
    "ones_like",
    "zeros_like",
}


def fuse(job: FusedJob) -> Runner | None:
    targets = [[variable.value for variable in variables] for variables in job.targets]
    size = sum(tensors[0].numel() for tensors in targets)
    compiles = job.jit_compile is True or (job.jit_compile == "auto" and size >= _WORTH_COMPILING)
    is_worthwhile = compiles or size >= _BLOCK or len(targets) >= _WORTH_JOINING
    first = targets[0][0]
    is_plain = all(
        type(x) is torch.nn.Parameter and x.is_contiguous() and x.device == first.device
        for tensors in targets
        for x in tensors
    )
    if not (job.is_element_wise and is_worthwhile and is_plain):
        return None
    count = len(targets[0])

    def in_place(kept_apart: Callable[..., Tensor], given: Tensor, *rest: Tensor) -> None:
        old = rest[:count]
        new = [kept_apart(x, old) for x in job.function(given, list(old), list(rest[count:]))]
        for target, value in zip(old, new, strict=True):
            target.copy_(value)

    def for_the_compiler(given: Tensor, *rest: Tensor) -> None:
        in_place(_recomputed, given, *rest)

    graph = _element_wise_graph(for_the_compiler, first, count, job.scalars)
    if graph is None:
        return None
    kernel = _compiled(graph, first, count, job) if compiles else None
    sources = [variable.value for variable in job.sources]
    run = kernel or _in_blocks(partial(in_place, _cloned_if_old), count)
    return FlatRunner(run, targets, job.borrowed, sources, adopts=kernel is not None)


def _cloned_if_old(new: Tensor, old: Sequence[Tensor]) -> Tensor:
    return new.clone() if any(new is x for x in old) else new


def _recomputed(new: Tensor, old: Sequence[Tensor]) -> Tensor:
    # The compiler drops a clone, and would read a kept weight after the new one has been written.
    return new.neg().neg()


def can_fuse_now() -> bool:
    return current_stateless_scope() is None


def _examples(like: Tensor, shape: tuple[int, ...], count: int) -> list[Tensor]:
    return [torch.ones(shape, dtype=like.dtype, device=like.device) for _ in range(count + 1)]


def _element_wise_graph(function: Any, like: Tensor, count: int, scalars: Sequence[Tensor]) -> Any:
    """The function's trace, if that proves that neither shapes nor neighbours matter to it."""
    try:
        # Copies, as one tensor that is passed twice would be traced as one input.
        flat, wide = (
            make_fx(function)(*_examples(like, shape, count), *(x.clone() for x in scalars))
            for shape in ((5,), (2, 3))
        )
    except Exception:  # such as a branch on a tensor's value, which the plain path takes
        return None
    for node in flat.graph.nodes:
        if node.op == "call_function":
            values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
            is_scalar = all(getattr(value, "ndim", None) == 0 for value in values)
            name = str(node.target).split(".")[1]
            if not (is_scalar or name in _HARMLESS or torch.Tag.pointwise in node.target.tags):
                return None
    return flat if flat.code == wide.code else None


def _compiled(graph: Any, like: Tensor, count: int, job: FusedJob) -> Any:
    # The first length decides whether the kernel uses threads.
    examples = [*_examples(like, (_WORTH_COMPILING,), count), *(x.clone() for x in job.scalars)]
    try:
        with warnings.catch_warnings(action="ignore"):
            if like.is_cpu:
                kernel = _without_guards(graph, examples)
            else:
                kernel = torch.compile(graph.forward, dynamic=True, fullgraph=True)
            kernel(*examples)
    except Exception as error:
        if job.jit_compile is True:
            job.warn(f"jit_compile=True failed, so the update runs uncompiled: {error}")
        return None
    return kernel


def _without_guards(graph: Any, examples: list[Tensor]) -> Callable[..., None]:
    """The compiler behind `torch.compile`, whose checks at each call add a fifth to a large step.

    `flat` makes the vectors flat and of one length. Only the caller's can be laid out in
    another way than the examples.
    """
    from torch import _inductor

    symbolic = make_fx(graph, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*examples)
    inputs = [node.meta["val"] for node in symbolic.graph.find_nodes(op="placeholder")]
    kernel: Any = _inductor.compile(symbolic, inputs)

    def run(given: Tensor, weight: Tensor, *rest: Tensor) -> None:
        given = given.cpu().contiguous()
        kernel(given.clone() if given.data_ptr() == weight.data_ptr() else given, weight, *rest)

    return run


def _in_blocks(function: Callable[..., None], count: int) -> Callable[..., None]:
    def run(*arguments: Tensor) -> None:
        vectors, scalars = arguments[: count + 1], arguments[count + 1 :]
        if len(vectors[0]) <= _BLOCK or not vectors[0].is_cpu:
            function(*arguments)
            return
        for blocks in zip(*(vector.split(_BLOCK) for vector in vectors), strict=True):
            function(*blocks, *scalars)

    return run
