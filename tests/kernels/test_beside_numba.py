"""numba shares llvmlite's one LLVM with the kernels."""

from importlib.util import find_spec

import pytest

from support.processes import run_python

pytestmark = [
    pytest.mark.stack,
    pytest.mark.cpu,
    pytest.mark.skipif(find_spec("numba") is None, reason="only Colab's stacks have numba"),
]

PROGRAM = """
import numpy as np

def use_numba():
    import numba

    assert numba.njit(lambda x: np.maximum(x, 2.0).sum())(np.arange(4.0)) == 9

def use_a_kernel(**options):
    import talweg, keras

    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(1000, 9)(ids))
    model.compile(talweg.optimizers.LazyAdam(**options), "mse")
    losses = model.fit(np.arange(64), np.ones((64, 9)), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert model.optimizer.table_paths()[0].path == "kernel", model.optimizer.table_paths()
"""
ORDERS = {
    "numba first": "use_numba(); use_a_kernel(amsgrad=True); use_numba()",
    "talweg first": "use_a_kernel(); use_numba(); use_a_kernel(amsgrad=True)",
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_both_compile_in_one_process(order, tmp_path):
    run_python(PROGRAM + order, tmp_path, TALWEG_CACHE_DIR=str(tmp_path))
