"""From a jaxpr to a kernel's program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from talweg.backend.protocol import Tensor
from talweg.backend.row_kernels import READS_OTHER_TENSOR, READS_UPDATES
from talweg.kernels.program import NotRowWiseError, Operand, Recorder, Value, check_dtype

_SAME_NAME = "add sqrt rsqrt square exp expm1 log log1p tanh sin cos floor ceil sign is_finite not"
_OPERATIONS = {name: name for name in _SAME_NAME.split()} | {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"},
    **{"abs": "absolute", "max": "maximum", "min": "minimum", "logistic": "sigmoid"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "and": "minimum", "or": "maximum"},
    **{"copy": "same", "stop_gradient": "same"},
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def translate(
    function: Callable[..., list[Tensor]], recorder: Recorder, inputs: Sequence[Value]
) -> list[Operand]:
    examples = [jax.ShapeDtypeStruct(value.shape, "float32") for value in inputs]
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), "int32"), *examples)
    return _evaluate(traced, recorder, [None, *inputs])


def _evaluate(traced: Any, recorder: Recorder, inputs: list[Any]) -> list[Operand]:
    jaxpr = traced.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
        known[variable] = _constant(constant, recorder)

    def read(atom: Any) -> Any:
        value = _constant(atom.val, recorder) if isinstance(atom, Literal) else known[atom]
        if value is None:
            raise NotRowWiseError(READS_UPDATES)
        return value

    for equation in jaxpr.eqns:
        operands, name = list(map(read, equation.invars)), equation.primitive.name
        if name in _CALLS:
            results = _evaluate(equation.params[_CALLS[name]], recorder, operands)
        else:
            results = [_record(equation, operands, recorder)]
        known |= dict(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(value: Any, recorder: Recorder) -> Value:
    if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
        raise NotRowWiseError(READS_OTHER_TENSOR)
    return recorder.reshaped(np.asarray(value).item(), np.shape(value))


def _record(equation: Any, operands: list[Value], recorder: Recorder) -> Operand:
    name, parameters = equation.primitive.name, equation.params
    if len(equation.outvars) != 1:
        raise NotRowWiseError(f"uses JAX's `{name}`")
    result = equation.outvars[0].aval
    if name == "convert_element_type":
        return recorder.cast(operands[0], result.dtype.name)
    check_dtype(result.dtype.name)
    if name in _OPERATIONS:
        return recorder.apply(_OPERATIONS[name], *operands)
    if name in ("broadcast_in_dim", "squeeze", "reshape") and not (
        name == "reshape" and parameters["dimensions"]
    ):
        return recorder.reshaped(operands[0], result.shape)
    if name == "reduce_sum":
        return recorder.summed(operands[0], result.shape)
    if name == "integer_pow":
        return recorder.apply("power", operands[0], parameters["y"])
    if name == "select_n" and len(operands) == 3:
        return recorder.apply("where", operands[0], operands[2], operands[1])
    if name == "clamp":
        return recorder.apply("clip", operands[1], operands[0], operands[2])
    raise NotRowWiseError(f"uses JAX's `{name}`")
