"""From a trace of torch's operations to a kernel's program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from talweg.backend.protocol import Tensor
from talweg.backend.row_kernels import READS_OTHER_TENSOR, READS_UPDATES
from talweg.kernels.program import NotRowWiseError, Operand, Recorder, Value, check_dtype

_SAME_NAME = """add sqrt rsqrt exp expm1 log log1p tanh sin cos floor ceil maximum minimum where
    sigmoid relu"""
_OPERATIONS = {name: name for name in _SAME_NAME.split()} | {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"},
    **{"abs": "absolute", "reciprocal": "inverse", "sign": "sign_or_zero", "isnan": "is_nan"},
    **{"clamp_min": "maximum", "clamp_max": "minimum", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"bitwise_and": "minimum", "bitwise_or": "maximum", "bitwise_not": "not"},
    **{"logical_not": "not", "clone": "same", "detach": "same", "alias": "same"},
}
_RESHAPES = ("view", "_unsafe_view", "expand", "unsqueeze", "squeeze")
_FILLS = {"zeros": 0.0, "zeros_like": 0.0, "ones": 1.0, "ones_like": 1.0}
_HARMLESS_KEYWORDS = {"dtype", "device", "layout", "pin_memory", "memory_format"}


def translate(
    function: Callable[..., list[Tensor]], recorder: Recorder, inputs: Sequence[Value]
) -> list[Operand]:
    examples = [torch.ones(value.shape, dtype=torch.float32, device="cpu") for value in inputs]
    updates = torch.zeros((), dtype=torch.int32, device="cpu")
    traced = make_fx(lambda tensors: function(*tensors))([updates, *examples])
    placeholders = traced.graph.find_nodes(op="placeholder")
    known: dict[Any, Operand] = dict(zip(placeholders[1:], inputs, strict=True))

    def read(argument: Any) -> Operand:
        if isinstance(argument, int | float):
            return argument
        if argument not in known:
            is_count = argument is placeholders[0]
            raise NotRowWiseError(READS_UPDATES if is_count else READS_OTHER_TENSOR)
        return known[argument]

    for node in traced.graph.find_nodes(op="get_attr"):
        # Only a tensor that the rule itself has just made from a number is sure to stay.
        tensor = getattr(traced, node.target)
        if tensor.numel() == 1 and all(_name(user) == "lift_fresh_copy" for user in node.users):
            known[node] = recorder.reshaped(tensor.item(), tuple(tensor.shape))
    for node in traced.graph.nodes:
        if node.op == "call_function":
            known[node] = _record(node, read, recorder)
    return list(map(read, traced.graph.output_node().args[0]))


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _record(node: Any, read: Callable[[Any], Operand], recorder: Recorder) -> Operand:
    name, arguments, result = _name(node), node.args, node.meta.get("val")
    if not isinstance(result, torch.Tensor) or node.kwargs.keys() - _HARMLESS_KEYWORDS:
        raise NotRowWiseError(f"uses torch's `{node.target}`")
    shape, dtype = tuple(result.shape), str(result.dtype).removeprefix("torch.")
    if name in ("_to_copy", "lift_fresh_copy"):
        return recorder.cast(read(arguments[0]), dtype)
    if name in (*_FILLS, "full", "full_like", "scalar_tensor"):
        fill = _FILLS[name] if name in _FILLS else read(arguments[-1])
        return recorder.reshaped(recorder.cast(fill, dtype), shape)
    check_dtype(dtype)
    if name in _RESHAPES:
        return recorder.reshaped(read(arguments[0]), shape)
    if name in ("sum", "mean"):
        return recorder.summed(read(arguments[0]), shape, is_mean=name == "mean")
    if name == "clamp":
        value = read(arguments[0])
        for operation, limit in zip(("maximum", "minimum"), arguments[1:], strict=False):
            value = value if limit is None else recorder.apply(operation, value, read(limit))
        return value
    if name == "lerp":
        return _lerp(recorder, *map(read, arguments))
    if name == "rsub" and len(arguments) == 2:
        return recorder.apply("subtract", read(arguments[1]), read(arguments[0]))
    if name not in _OPERATIONS or (name in ("add", "sub") and len(arguments) > 2):
        raise NotRowWiseError(f"uses torch's `{node.target}`")
    value = recorder.apply(_OPERATIONS[name], *map(read, arguments))
    return recorder.apply("truth", value) if dtype == "bool" else value  # True + True is True


def _lerp(recorder: Recorder, start: Operand, end: Operand, share: Operand) -> Operand:
    """From the nearer end, as torch's own does, so that a share of 1 gives exactly `end`."""
    do, constant = recorder.apply, recorder.constant_of(share)
    from_start = do("lerp", start, end, share)
    if constant is not None and abs(constant) < 0.5:
        return from_start
    from_end = do("lerp", end, start, do("subtract", 1.0, share))
    return do("where", do("less", do("absolute", share), 0.5), from_start, from_end)
