"""Small keyed tables."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import to_numpy
from talweg.layers import KeyedEmbedding


def seeded_layer(capacity, width=3, **arguments):
    """With the same initial values on every back end."""
    layer = KeyedEmbedding(capacity, width, **arguments)
    layer.build()
    layer.embeddings.assign(np.random.default_rng(0).normal(0, 0.1, layer.embeddings.shape))
    return layer


def keyed_model(optimizer, capacity=32, compiling=None, **arguments):
    keys = keras.Input((2,), dtype="int32")
    vectors = seeded_layer(capacity, name="items", **arguments)(keys)
    head = keras.layers.Dense(1, kernel_initializer="ones", name="head")
    model = keras.Model(keys, head(vectors), name="shop")
    model.compile(optimizer, "mse", **(compiling or {}))
    return model


def drifting(size=96, first=0, seed=0):
    """Keys of ids that come and go, and a target for each."""
    ids = first + np.arange(size) // 2 + np.random.default_rng(seed).integers(0, 6, size)
    return talweg.keys(ids * 2**33 - 1), np.sin(ids).astype("float32")


def rows_of(layer, ids):
    return to_numpy(layer.rows_of(talweg.keys(ids))).astype("int64")


def vectors_by_key(layer):
    keys, vectors = layer.keys_and_vectors()
    return dict(zip(keys.tolist(), vectors.tolist(), strict=True))


def after_a_run():
    """The weights after a few steps with evictions, in the current scope of distribution."""
    model = keyed_model(talweg.optimizers.MovingAverage(talweg.optimizers.LazyAdam(0.1)))
    evict = talweg.callbacks.EvictRows(2, keep_free=0.75)
    model.fit(*drifting(48), 8, shuffle=False, callbacks=[evict], verbose=0)
    assert model.get_layer("items").usage().evicted > 0
    return [*model.get_weights(), to_numpy(model.optimizer.averages()[0])]


def check_that_replicas_are_refused():
    model = keyed_model(talweg.optimizers.LazyAdam())
    with pytest.raises(NotImplementedError, match="cannot train on 2 replicas"):
        model.fit(*drifting(8), verbose=0)
    assert model.get_layer("items").usage().steps == 0
