"""From a TensorFlow graph to a kernel's program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from talweg.backend.protocol import Tensor
from talweg.backend.row_kernels import READS_OTHER_TENSOR, READS_UPDATES
from talweg.kernels.program import NotRowWiseError, Operand, Recorder, Value, check_dtype

_SAME_NAME = """Sqrt Rsqrt Square Exp Expm1 Log Log1p Tanh Sin Cos Floor Ceil Sign Maximum Minimum
    Sigmoid Relu Less Greater Equal"""
_OPERATIONS = {name: name.lower() for name in _SAME_NAME.split()} | {
    **{"AddV2": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide", "Pow": "power"},
    **{"Neg": "negative", "Abs": "absolute", "Reciprocal": "inverse", "SelectV2": "where"},
    **{"LessEqual": "less_equal", "GreaterEqual": "greater_equal", "NotEqual": "not_equal"},
    **{"LogicalAnd": "minimum", "LogicalOr": "maximum", "LogicalNot": "not"},
    **{"IsFinite": "is_finite", "IsNan": "is_nan", "Identity": "same", "StopGradient": "same"},
}
_RESHAPES = ("Reshape", "BroadcastTo", "ExpandDims", "Squeeze")
_FILLS = {"ZerosLike": 0.0, "OnesLike": 1.0}


def translate(
    function: Callable[..., list[Tensor]], recorder: Recorder, inputs: Sequence[Value]
) -> list[Operand]:
    examples = [tf.TensorSpec((), "int32"), *(tf.TensorSpec(value.shape) for value in inputs)]
    traced = tf.function(lambda *x: function(*x), autograph=False)
    graph = traced.get_concrete_function(*examples).graph
    if graph.external_captures:
        raise NotRowWiseError(READS_OTHER_TENSOR)
    if effects := [op.type for op in graph.get_operations() if op.op_def.is_stateful]:
        raise NotRowWiseError(f"uses TensorFlow's `{effects[0]}`")
    known: dict[str, Operand] = {x.name: v for x, v in zip(graph.inputs[1:], inputs, strict=True)}

    def read(tensor: Tensor) -> Operand:
        if tensor is graph.inputs[0]:
            raise NotRowWiseError(READS_UPDATES)
        if tensor.name not in known:
            known[tensor.name] = _record(tensor, read, recorder)
        return known[tensor.name]

    return list(map(read, graph.outputs))


def _record(tensor: Tensor, read: Callable[[Any], Operand], recorder: Recorder) -> Operand:
    name, inputs = tensor.op.type, tensor.op.inputs
    if not tensor.shape.is_fully_defined():
        raise NotRowWiseError(f"uses TensorFlow's `{name}`")
    shape = tuple(tensor.shape)
    if name == "Const":
        values = np.unique(tf.get_static_value(tensor))
        if len(values) != 1:
            raise NotRowWiseError(READS_OTHER_TENSOR)
        return recorder.reshaped(values.item(), shape)
    if name == "Cast":
        return recorder.cast(read(inputs[0]), tensor.dtype.name)
    if name in _OPERATIONS:
        operands = list(map(read, inputs))
        check_dtype(tensor.dtype.name)
        return recorder.apply(_OPERATIONS[name], *operands)
    check_dtype(tensor.dtype.name)
    if name in _RESHAPES or name == "Fill":
        return recorder.reshaped(read(inputs[name == "Fill"]), shape)
    if name in _FILLS:
        return recorder.reshaped(_FILLS[name], shape)
    if name in ("Sum", "Mean"):
        return recorder.summed(read(inputs[0]), shape, is_mean=name == "Mean")
    raise NotRowWiseError(f"uses TensorFlow's `{name}`")
