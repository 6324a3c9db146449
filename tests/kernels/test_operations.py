"""Each operation of a program against NumPy, as each version of LLVM compiles it in its own way."""

import numpy as np
import pytest

from support.raw_kernels import HAS_KERNELS
from talweg.kernels import library
from talweg.kernels.buffers import buffer_of
from talweg.kernels.program import Recorder

pytestmark = [
    pytest.mark.once,
    pytest.mark.stack,
    pytest.mark.skipif(not HAS_KERNELS, reason="a stack without the extra `fast`"),
]

UNARY = "negative absolute sqrt floor ceil exp expm1 log log1p tanh sin cos"
BINARY = """add subtract multiply divide power maximum minimum less less_equal greater greater_equal
    equal not_equal"""
ARGUMENT_COUNTS = dict.fromkeys(UNARY.split(), 1) | dict.fromkeys(BINARY.split(), 2) | {"where": 3}
VALUES = np.array([-np.inf, -2.5, -1, 0, 0.25, 1, 3, np.inf, np.nan], "float32")


def test_all_operations_are_listed_here():
    from talweg.kernels import arithmetic as a

    tables = a._INSTRUCTIONS | a._COMPARISONS | a._EXTREMES | a._INTRINSICS | a._FROM_C
    assert tables.keys() <= ARGUMENT_COUNTS.keys()


@pytest.mark.parametrize("width", [1, 9], ids=["on scalars", "on vectors"])
def test_each_operation_gives_numpy_s_numbers(width):
    recorder, shape = Recorder(rows=3, width=2), (3, min(width, 2))
    recorder.gradient(shape)
    inputs = [recorder.column(shape) for _ in range(3 + len(ARGUMENT_COUNTS))][:3]
    results = [recorder.apply(name, *inputs[:count]) for name, count in ARGUMENT_COUNTS.items()]
    program = recorder.finish([*inputs, *results]).program

    first, second = (grid.reshape(-1, width).copy() for grid in np.meshgrid(VALUES, VALUES))
    given = [first, second, np.full_like(first, 7)]
    outputs = [np.zeros_like(first) for _ in results]
    settings, unused = np.array([1, True, False, len(first)], "int32"), np.zeros((1, 1), "float32")
    gradient = np.arange(len(first), dtype="int32"), np.ones_like(first)
    arrays = [settings, unused, unused, *gradient, *given, *outputs]
    library.kernel_for(program).run(list(map(buffer_of, arrays)))

    for (name, count), actual in zip(ARGUMENT_COUNTS.items(), outputs, strict=True):
        # A condition is a truth value, so never NaN.
        known = ~np.isnan(first) if name == "where" else np.ones(first.shape, bool)
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*given[:count]).astype("float32")
        np.testing.assert_allclose(actual[known], expected[known], 1e-6, err_msg=name)
