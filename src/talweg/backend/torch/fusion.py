"""Running an element-wise function over many variables at the speed of one fused kernel.

The quickest way is talweg's own kernel, in `dense_kernel`. Otherwise torch compiles the function
once for all lengths, or it runs in blocks whose temporaries stay in the cache; `flat` feeds those.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from talweg.backend.protocol import FusedJob, Runner, Tensor
from talweg.backend.scopes import current_stateless_scope
from talweg.backend.torch import dense_kernel
from talweg.backend.torch.compiling import compiled
from talweg.backend.torch.flat import LINE, FlatRunner, Kernel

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
    return dense_kernel.runner_for(job) or _by_torch(job)


def _by_torch(job: FusedJob) -> Runner | None:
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

    def examples(shape: tuple[int, ...], columns: Sequence[int] = ()) -> list[Tensor]:
        """New tensors, as one that is passed twice would be traced as one input."""
        scalars = [x[0] if place in job.by_set else x for place, x in enumerate(job.scalars)]
        return [
            *(torch.ones(shape, dtype=first.dtype, device=first.device) for _ in range(count + 1)),
            *(x.repeat(shape[0], 1) if i in columns else x.clone() for i, x in enumerate(scalars)),
        ]

    graph = _element_wise_graph(for_the_compiler, examples((5,)), examples((2, 3), job.by_set))
    if graph is None:
        return None

    @cache
    def kernel_for(columns: tuple[int, ...]) -> tuple[Kernel, bool]:
        # The first length decides whether the kernel uses threads.
        shape = (_WORTH_COMPILING // LINE, LINE) if columns else (_WORTH_COMPILING,)
        kernel = compiled(graph, examples(shape, columns), job) if compiles else None
        in_blocks = _in_blocks(partial(in_place, _cloned_if_old), count, columns)
        return kernel or in_blocks, kernel is not None

    return FlatRunner(job, targets, kernel_for)


def _cloned_if_old(new: Tensor, old: Sequence[Tensor]) -> Tensor:
    return new.clone() if any(new is x for x in old) else new


def _recomputed(new: Tensor, old: Sequence[Tensor]) -> Tensor:
    # The compiler drops a clone, and would read a kept weight after the new one has been written.
    return new.neg().neg()


def can_fuse_now() -> bool:
    return current_stateless_scope() is None


def _element_wise_graph(function: Any, vectors: list[Tensor], matrices: list[Tensor]) -> Any:
    """The function's trace, if that proves that neither shapes nor neighbours matter to it."""
    try:
        flat, wide = make_fx(function)(*vectors), make_fx(function)(*matrices)
    except Exception:  # such as a branch on a tensor's value, which the plain path takes
        return None
    for node in wide.graph.nodes:
        if node.op == "call_function":
            values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
            is_scalar = all(getattr(value, "ndim", None) == 0 for value in values)
            name = str(node.target).split(".")[1]
            if not (is_scalar or name in _HARMLESS or torch.Tag.pointwise in node.target.tags):
                return None
    return flat if flat.code == wide.code else None


def _in_blocks(function: Kernel, count: int, columns: Sequence[int]) -> Kernel:
    are_split = {*range(count + 1), *(count + 1 + place for place in columns)}
    length = _BLOCK // LINE if columns else _BLOCK

    def run(*arguments: Tensor) -> None:
        if len(arguments[0]) <= length or not arguments[0].is_cpu:
            function(*arguments)
            return
        blocks = [x.split(length) if i in are_split else repeat(x) for i, x in enumerate(arguments)]
        for block in zip(*blocks, strict=False):
            function(*block)

    return run
