"""What TensorFlow would hand to a GPU."""

import re

import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, compiled_apply, tensor, variable
from talweg import Rows, SlowPathWarning
from talweg.optimizers import LazyAdam, MovingAverage

pytestmark = [pytest.mark.backend("tensorflow"), pytest.mark.stack]
LARGE = 125_000

if BACKEND == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.framework.config import disable_op_determinism

    from talweg.backend.tensorflow import rows


def some_rows():
    return Rows(tensor(np.arange(12), "int32"), tensor(np.ones((12, 4))))


def step_of(optimizer, **arguments):
    table = variable(np.zeros((LARGE, 4)))
    optimizer.build([table])
    return tf.function(lambda g: optimizer.apply([g], [table]), autograph=False, **arguments)


def test_no_integers_are_scattered(monkeypatch):
    """On a GPU, such a scatter takes its whole variable to the host and back."""
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    optimizer = MovingAverage(LazyAdam(state_dtype="bfloat16", gradient_accumulation_steps=2))
    graph = step_of(optimizer).get_concrete_function(some_rows()).graph.as_graph_def()
    nodes = [*graph.node, *(node for part in graph.library.function for node in part.node_def)]
    scattered = {tf.as_dtype(n.attr["dtype"].type).name for n in nodes if "Scatter" in n.op}
    assert scattered == {"float32", "bfloat16", "float64"}


def test_xla_knows_how_often_the_search_loops():
    """Else the host would wait for the device at each turn."""
    step = step_of(LazyAdam(), jit_compile=True)
    text = step.experimental_get_compiler_ir(some_rows())(stage="optimized_hlo")
    loops = re.findall(r" while\(.*", text)
    assert loops
    assert all("known_trip_count" in loop for loop in loops)


@pytest.mark.parametrize(("on_gpu", "xla"), [(True, False), (True, True), (False, False)])
def test_op_determinism_warns_where_it_costs_a_table(on_gpu, xla, monkeypatch, request):
    if on_gpu:
        monkeypatch.setattr(rows, "is_on_gpu", lambda _: True)
    apply = compiled_apply(talweg.optimizers.SGD(lazy=True), [variable(np.zeros((LARGE, 4)))], xla)
    tf.config.experimental.enable_op_determinism()
    request.addfinalizer(disable_op_determinism)
    if on_gpu and not xla:
        with pytest.warns(SlowPathWarning, match="op determinism.*jit_compile=True"):
            apply([some_rows()])
    else:
        apply([some_rows()])  # a warning is an error here
