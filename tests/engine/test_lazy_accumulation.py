"""Accumulating a large table's gradient by the log of its touched rows."""

import numpy as np
import pytest

import talweg
from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    dense,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import cases
from talweg.optimizers import LazyAdam, MovingAverage

ROWS = 12


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(talweg.engine.chain.accumulation, "is_large", lambda _: True)


def rows(ids, scale):
    return talweg.Rows(
        tensor(ids, "int32"), tensor(np.outer(np.ones(len(ids)), [scale, 1.0 * scale]))
    )


STREAMS = {
    "repeats, and a row that cancels": [([1, 2], 1), ([2, 3], -1), ([1, 1], 2)] * 2,
    "a short last batch": [([1, 2, 4], 1), ([5, 6, 7], 2), ([8], 3)] * 2,
    "more ids than the log holds": [(range(i, i + 7), i + 1) for i in range(6)],
}


@pytest.mark.in_turn
@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [True])
@pytest.mark.parametrize("stream", cases(STREAMS, quick=["a short last batch"]))
@pytest.mark.full("tensorflow")
def test_three_micro_batches_equal_their_mean(stream, xla):
    def new(**options):
        return MovingAverage(LazyAdam(0.1, weight_decay=0.5, global_clipnorm=1.0, **options), 0.5)

    ours, expected = ([variable(np.ones((ROWS, 2)))] for _ in range(2))
    optimizer, plain = new(gradient_accumulation_steps=3), new()
    apply = compiled_apply(optimizer, ours, xla)
    for start in (0, 3):
        gradients = [rows(list(ids), scale) for ids, scale in stream[start : start + 3]]
        for gradient in gradients:
            apply([gradient])
        plain.apply([tensor(sum(dense(*snapshot(g), ROWS) for g in gradients) / 3)], expected)
    assert_close(ours + optimizer.averages(), expected + plain.averages())


def test_rows_outside_the_log_are_not_read_unless_a_gradient_was_dense():
    table, optimizer = variable(np.ones((ROWS, 2))), LazyAdam(0.125, gradient_accumulation_steps=2)
    optimizer.build([table])
    (accumulator,) = (v for v in optimizer.variables if "accumulator" in v.name)
    accumulator.assign(dense([9], [[1, 1]], ROWS))
    for _ in range(2):
        optimizer.apply([rows([0], 1)])
    assert_identical([snapshot([table])[0][9]], [[1, 1]])
    optimizer.apply([rows([0], 1)])
    optimizer.apply([tensor(dense([5], [[1, 1]], ROWS))])
    assert np.flatnonzero(snapshot([table])[0][:, 0] != 1).tolist() == [0, 5, 9]
