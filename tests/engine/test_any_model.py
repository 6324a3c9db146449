"""The fast path for models that were not written for it, and the cure where there is none."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

from support.arrays import assert_close
from support.catalogue import cases, in_full, wrap
from support.models import Fixed, data, fit, small_model
from talweg import SlowPathWarning, TalwegWarning
from talweg.optimizers import SGD, LazyAdam, Partition

LARGE = 125_000
Embedding = keras.layers.Embedding


class Sampled(keras.layers.Layer):
    """Takes rows from a matrix and from a vector, as a sampled softmax does."""

    def __init__(self, rows, width, embeddings_initializer, is_tied=False, **arguments):
        super().__init__(**arguments)
        self.matrix = self.add_weight(shape=(rows, width), initializer=Fixed(), name="embeddings")
        self.vector = self.add_weight(shape=(rows,), initializer=Fixed(), name="offsets")
        self.is_tied = is_tied

    def call(self, ids):
        rows = ops.take(self.matrix, ids, axis=0) * ops.take(self.matrix, -1 - ids, axis=0)
        rows = rows + ops.take(self.vector, ids, axis=0)[..., None]
        return rows * ops.mean(self.matrix) if self.is_tied else rows


def divided(table, rest):
    return keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(rest, {".*table.*": table})
    )


def lazy(**options):
    return SGD(0.125, lazy="table", **options)


SETUPS = {
    "stock": (Embedding, lazy),
    "stock without kernels": (Embedding, lambda: lazy(jit_compile=False)),
    "take": (Sampled, lazy),
    "Partition": (Embedding, lambda: wrap("SWA", Partition({"table": lazy()}, SGD(0.125)))),
    "MultiOptimizer": (Embedding, lambda: divided(lazy(), keras.optimizers.SGD(0.125))),
    "wrapped MultiOptimizer": (Sampled, lambda: wrap("SWA", divided(lazy(), SGD(0.125)))),
}


@pytest.mark.stack
@pytest.mark.parametrize("name", cases(list(SETUPS), quick=["take", "MultiOptimizer"]))
def test_rows_are_found_and_give_the_numbers_of_keras_s_sgd(name):
    """Plain SGD does nothing to an untouched row, so there lazy and dense agree."""
    if "Multi" in name and not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("Keras has no MultiOptimizer yet.")
    layer, make = SETUPS[name]
    model = small_model(make(), layer)
    assert_close(fit(model), fit(small_model(keras.optimizers.SGD(0.125), layer)))
    parts = getattr(model.optimizer, "optimizers", [model.optimizer])
    paths = [each.path for part in parts for each in getattr(part, "table_paths", list)()]
    assert paths
    assert set(paths) <= {"kernel", "rows"}


def embedding_with_padding(table, ids):
    import torch

    return torch.nn.functional.embedding(ids, table, padding_idx=int(ids[0, 0]))


def bags(mode, weigh=lambda ids, table: None):
    def look_up(table, ids):
        from torch.nn.functional import embedding_bag

        options = {"per_sample_weights": weigh(ids, table), "padding_idx": int(ids[0, 0])}
        return embedding_bag(ids, table, mode=mode, **options)[:, None].expand(-1, 3, -1)

    return look_up


def along_axis(table, ids):
    rows = ops.take_along_axis(table, ops.reshape(ids, (-1, 1)), axis=0)
    return ops.reshape(rows, (-1, 3, 4))


@pytest.mark.stack
@pytest.mark.backend("jax")
@pytest.mark.parametrize("look_up", [lambda table, ids: table[ids], in_full(along_axis)])
def test_jax_s_other_ways_to_look_rows_up(look_up):
    assert_trains_as_under_keras(look_up, is_fast=True)


@pytest.mark.stack
@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("look_up", "is_fast"),
    [
        (lambda table, ids: table[ids], True),
        (lambda table, ids: table[-1 - ids.long(), :], True),
        (embedding_with_padding, True),
        (along_axis, True),
        (bags("mean"), True),
        (bags("sum", lambda ids, table: ids / 4), True),
        (bags("sum", lambda ids, table: table[ids].sum(-1)), False),
        (bags("max"), False),
        (
            lambda table, ids: table.gather(0, (ids.reshape(-1, 1) + ids[:4, 0]) % 4).view(
                -1, 3, 4
            ),
            False,
        ),
        (lambda table, ids: table[ids[..., None], ids[..., None] % 4 + 0 * ids.new_ones(4)], False),
    ],
)
def test_torch_s_other_ways_to_look_rows_up(look_up, is_fast):
    assert_trains_as_under_keras(look_up, is_fast)


def assert_trains_as_under_keras(look_up, is_fast):
    class Own(Embedding):
        def call(self, ids):
            return look_up(self.embeddings.value, ids)

    model = small_model(lazy(), Own)
    assert_close(fit(model), fit(small_model(keras.optimizers.SGD(0.125), Own)))
    assert (model.optimizer.table_paths()[0].path != "whole") == is_fast


@pytest.mark.stack
@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("options", [{}, {"jit_compile": False, "gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("is_sparse", [False, in_full(True)])
def test_tensorflow_copies_no_table(options, is_sparse):
    import tensorflow as tf

    ids = keras.Input((3,), dtype="int32", sparse=is_sparse)
    layer = Embedding(LARGE, 4)
    model = keras.Model(ids, ops.sum(layer(ids), axis=(1, 2))[:, None])
    model.compile(wrap("MovingAverage", LazyAdam(**options)), "mse", jit_compile=False)
    x, y = data(4)
    x, table = tf.sparse.from_dense(x) if is_sparse else x, layer.embeddings.value
    model.train_on_batch(x, y)
    addresses = set()
    for _ in range(4):
        model.train_on_batch(x, y)
        # Two plain reads share their memory, unless each is a copy.
        reads = [
            np.from_dlpack(tf.raw_ops.ReadVariableOp(resource=table.handle, dtype="float32"))
            for _ in range(2)
        ]
        addresses |= {read.ctypes.data for read in reads}
        del reads
    assert len(addresses) == 1


class Entities(keras.layers.Layer):
    def __init__(self, is_tied):
        super().__init__(name="graph")
        self.entities, self.is_tied = self.add_weight((LARGE, 4), "ones", name="entities"), is_tied

    def call(self, ids):
        rows = ops.take(self.entities, ids, axis=0)
        return rows * ops.mean(self.entities) if self.is_tied else rows


@pytest.mark.stack
@pytest.mark.parametrize("is_tied", [False, in_full(True)])
def test_a_large_weight_that_is_only_looked_up_is_pointed_out(is_tied):
    ids = keras.Input((3,), dtype="int32")
    rows = Embedding(LARGE, 4)(ids) + Entities(is_tied)(ids)
    model = keras.Model(ids, ops.sum(rows, axis=(1, 2))[:, None])
    model.compile(wrap("SkipNonFinite", LazyAdam(jit_compile=False)), "mse")
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, size=8)
    cures = [str(w.message).rpartition("path: ")[2] for w in caught if w.category is TalwegWarning]
    assert cures == ([] if is_tied else ["'graph/entities'."])


def reasons_given(model):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, size=8)
    return [str(w.message) for w in caught if w.category is SlowPathWarning]


def test_the_warning_names_the_one_table_at_fault_and_its_own_cure():
    ids = keras.Input((3,), dtype="int32")
    layers = [
        Embedding(LARGE, 4, name="plain"),
        Embedding(LARGE, 4, name="penalized", embeddings_regularizer="l2"),
        Embedding(LARGE, 4, name="by_activity", activity_regularizer="l2"),
        Sampled(LARGE, 4, None, is_tied=True, name="tied"),
    ]
    model = keras.Model(ids, ops.sum(sum(layer(ids) for layer in layers), axis=(1, 2))[:, None])
    model.compile(LazyAdam(), "mse")
    penalized, tied = reasons_given(model)
    assert all(word in penalized for word in ("'penalized/embeddings'", "activity_regularizer"))
    assert all(word in tied for word in ("'tied/embeddings'", "tied weights"))
    assert "tied" not in penalized
    assert not any(word in tied for word in ("regularizer", "LossScale", "jit", "scale_loss"))


@pytest.mark.full
def test_a_slow_table_within_a_multi_optimizer_warns():
    def layer(*arguments, **keywords):
        return Embedding(*arguments, **keywords, embeddings_regularizer="l2")

    for make in (divided, lambda *parts: wrap("SkipNonFinite", divided(*parts))):
        (reason,) = reasons_given(small_model(make(lazy(), SGD()), layer, LARGE))
        assert "activity_regularizer" in reason


@pytest.mark.full
@pytest.mark.backend("tensorflow", "torch")  # XLA casts only the rows that are looked up
def test_a_table_that_is_cast_whole_warns():
    def layer(*arguments, **keywords):
        return Sampled(*arguments, **keywords, dtype="mixed_bfloat16")

    (reason,) = reasons_given(small_model(LazyAdam(), layer, LARGE))
    assert "autocast=False" in reason


@pytest.mark.backend("torch")
def test_torch_s_other_ways_to_a_gradient_lose_nothing():
    import torch

    model = small_model(LazyAdam(), Embedding)
    model.optimizer.build(model.trainable_variables)
    table, head = (v.value for v in model.trainable_variables[:2])

    def loss():
        return model.optimizer.scale_loss((model(data()[0]) ** 2).sum())

    (expected,) = torch.autograd.grad((model(data()[0]) ** 2).sum(), [table])
    assert_close(torch.autograd.grad(loss(), [table]), [expected])
    loss().backward(inputs=[head])
    assert table.grad is None
    for _ in range(2):
        model.optimizer.scale_loss(loss()).backward()
    assert table.grad.is_sparse
    assert_close([table.grad.to_dense()], [2 * expected], atol=1e-5)
    model.zero_grad()
    table.register_hook(lambda gradient: 3 * gradient)
    loss().backward()
    assert_close([table.grad], [3 * expected], atol=1e-5)
