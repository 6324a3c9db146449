"""Row-sparse gradients: their meaning, and what is refused."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    dense,
    native_sparse,
    snapshot,
    tensor,
    variable,
)
from talweg import Rows, TalwegWarning
from talweg.optimizers import SGD, Adam, LazyAdam

XLA_CHOICES = [True, False] if BACKEND == "tensorflow" else [True]


def test_sixteen_equal_ids_take_one_step():
    model = keras.Sequential([talweg.layers.SparseEmbedding(2, 1, embeddings_initializer="ones")])
    model.compile(LazyAdam(0.1), "mse")
    model.fit(np.zeros(16, "int32"), np.zeros((16, 1)), batch_size=16, verbose=0)
    assert_close(model.weights, [[[0.9], [1.0]]])


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("clipping", ["clipnorm", "clipvalue", "global_clipnorm"])
def test_repeated_ids_are_summed_before_clipping(clipping, lazy):
    table = variable([[0.0], [0.0]])
    SGD(1, lazy=lazy, **{clipping: 2.5}).apply([native_sparse([0, 0], [[1], [2]], 2)], [table])
    assert_close([table], [[[-2.5], [0.0]]])


@pytest.mark.parametrize("xla", XLA_CHOICES)
def test_rows_that_sum_to_zero_are_untouched(xla):
    table = variable(np.ones((3, 1)))
    apply = compiled_apply(SGD(1, lazy=True, weight_decay=0.5), [table], xla)
    apply([Rows(tensor([0, 1, 0, 2], "int32"), tensor([[1], [0], [-1], [0.25]]))])
    assert_identical([table], [[[1], [1], [0.25]]])


def test_a_nan_gradient_touches_its_row_and_no_other():
    table = variable(np.ones((2, 2)))
    LazyAdam().apply([Rows([1], [[np.nan, 0.0]])], [table])
    np.testing.assert_array_equal(table.numpy(), [[1, 1], [np.nan, 1]])


@pytest.mark.parametrize("xla", XLA_CHOICES)
@pytest.mark.parametrize("size", [1, 2, 7, 64, 1001])
def test_compiled_merging_equals_numpy(size, xla):
    generator = np.random.default_rng(size)
    ids, values = generator.integers(0, 50, size), generator.normal(size=(size, 2))
    table = variable(np.zeros((50, 2)))
    compiled_apply(SGD(1, lazy=True), [table], xla)([Rows(tensor(ids, "int32"), tensor(values))])
    assert_close([table], [-dense(ids, values, 50)], atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 2, 3)])
@pytest.mark.parametrize("id_dtype", ["uint8", "int32", "int64"])
def test_ids_and_tables_of_any_rank(shape, id_dtype):
    ids = np.array([[0, 4], [4, 2]], id_dtype)
    values = np.random.default_rng(0).normal(size=(2, 2, *shape[1:]))
    table = variable(np.zeros(shape))
    SGD(1, lazy=True).apply([Rows(ids, values)], [table])
    assert_close([table], [-dense(ids.ravel(), values.reshape(4, *shape[1:]), 5)])


def test_no_ids_at_all():
    table, optimizer = variable(np.ones((3, 2))), LazyAdam(global_clipnorm=1.0)
    optimizer.apply([Rows([], [])], [table])
    assert_identical([table, optimizer.iterations], [np.ones((3, 2)), 1])


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (Rows([0, 3], np.ones((2, 2))), r"in \[0, 3\). Received: 3"),
        (Rows([-1], np.ones((1, 2))), "Received: -1"),
        (Rows(np.array([2**32 + 1]), np.ones((1, 2))), "Received: 4294967297"),
        (Rows([0.5], np.ones((1, 2))), "must be integers"),
        (Rows([0, 1], np.ones((1, 2))), r"indices of shape \(2,\), values of shape \(1, 2\)"),
        (Rows([0], np.ones((1, 1))), r"one row of shape \(2,\)"),
        (Rows([], np.ones((1, 2))), "one row of shape"),
        (np.ones((1, 2)), r"its shape, \(3, 2\). Received: shape=\(1, 2\)"),
    ],
)
def test_a_bad_gradient_is_refused_before_anything_changes(gradient, message):
    variables, optimizer = [variable([1.0], "bias"), variable(np.ones((3, 2)))], LazyAdam()
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.apply([tensor([1.0]), gradient], variables)
    assert_identical(variables + optimizer.variables, before)


@pytest.mark.backend("jax", "tensorflow")  # on torch, ids are known and raise as above
@pytest.mark.parametrize("xla", XLA_CHOICES)
@pytest.mark.parametrize("lazy", [True, False])
def test_a_compiled_step_drops_ids_that_are_out_of_range(xla, lazy):
    table = variable(np.zeros((3, 1)))
    apply = compiled_apply(SGD(1, lazy=lazy, clipnorm=1.0), [table], xla)
    apply([Rows(tensor([3, 1, -1, 99], "int32"), tensor([[5], [0.5], [5], [np.nan]]))])
    assert_identical([table], [[[0], [-0.5], [0]]])


@pytest.mark.backend("torch")
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("conversion", ["to_sparse", "to_sparse_csr"])
def test_any_torch_sparse_layout(conversion):
    table = variable(np.ones((2, 2)))
    gradient = getattr(tensor([[0, 0], [0.5, 0]]), conversion)()
    SGD(1, lazy=True, weight_decay=0.25).apply([gradient], [table])
    assert_identical([table], [[[1, 1], [0.25, 0.75]]])


def test_lazy_picks_tables_by_name_or_by_path():
    with keras.name_scope("items"):
        variables = [variable(np.ones((2, 2)), name) for name in ("embeddings", "kernel")]
    variables.append(variable(1.0, "kernel_scale"))
    for lazy, expected in [(True, ["embeddings"]), ("items/k|scale", ["kernel"]), (False, [])]:
        optimizer = Adam(lazy=lazy)
        optimizer.build(variables)
        assert [table.name for table in optimizer.tables()] == expected


def test_finding_no_table_warns():
    with pytest.warns(TalwegWarning, match=r"no table among 'kernel'.*lazy=\"regex\""):
        LazyAdam().build([variable([1.0], "kernel")])


def test_a_sparse_gradient_for_another_variable_warns_once_and_is_dense():
    variables = [variable(np.ones((2, 1))), variable(np.ones((2, 1)), "codes")]
    optimizer = SGD(1, lazy=True, weight_decay=0.5)
    gradient = native_sparse([0], [[0.25]], 2)
    with pytest.warns(TalwegWarning, match=r"'codes' has a sparse gradient.*regex"):
        optimizer.apply([gradient, gradient], variables)
    assert_identical(variables, [[[0.25], [1]], [[0.25], [0.5]]])
    optimizer.apply([gradient, gradient], variables)  # a second warning would be an error here
