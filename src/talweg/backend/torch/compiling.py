"""Having torch compile a traced update once, whatever numbers the rule's settings put into it."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from talweg.backend.protocol import FusedJob, Tensor
from talweg.backend.torch.flat import Kernel

# Each has an overload `Tensor`, which takes a tensor in place of its number.
_TAKE_TENSORS = {"add", "sub", "rsub", "mul", "div", "lerp", "clamp_min", "clamp_max", "lt", "gt"}

_kernels: dict[Any, Kernel] = {}


def compiled(graph: Any, examples: list[Tensor], job: FusedJob) -> Kernel | None:
    """None if torch's compiler fails."""
    graph, numbers = _with_numbers_as_inputs(graph)
    constants = [examples[0].new_full((), number) for number in numbers]
    key = graph.code, *((x.dtype, x.device, x.shape) for x in examples)
    try:
        kernel = _kernels.get(key) or _new_kernel(graph, [*examples, *constants])
    except Exception as error:
        if job.jit_compile is True:
            job.warn(f"jit_compile=True failed, so the update runs uncompiled: {error}")
        return None
    if not graph.graph.find_nodes(
        op="get_attr"
    ):  # a tensor of the rule's, which the code only names
        _kernels[key] = kernel

    def run(given: Tensor, weight: Tensor, *rest: Tensor) -> None:
        # A gradient can be the weight itself, but the kernel was compiled for separate memory.
        given = given.clone() if given.data_ptr() == weight.data_ptr() else given
        kernel(given, weight, *rest, *constants)

    return run


def _with_numbers_as_inputs(module: Any) -> tuple[Any, list[float]]:
    """A copy whose last arguments are the numbers that the graph has built in, and those."""
    graph, numbers = copy.deepcopy(module.graph), list[float]()
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in graph.nodes:
        operation = getattr(node.target, "overloadpacket", None)
        if operation and operation.__name__ in _TAKE_TENSORS and type(node.args[-1]) is float:
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"number_{len(numbers)}")
            numbers.append(node.args[-1])
            node.target, node.args = operation.Tensor, (*node.args[:-1], last_input)
    return torch.fx.GraphModule(module, graph), numbers


def _new_kernel(graph: Any, examples: list[Tensor]) -> Kernel:
    with warnings.catch_warnings(action="ignore"):
        if examples[0].is_cpu:
            kernel = _without_guards(graph, examples)
        else:
            kernel = torch.compile(graph.forward, dynamic=True, fullgraph=True)
        kernel(*examples)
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
    return lambda given, *rest: kernel(given.cpu().contiguous(), *rest)
