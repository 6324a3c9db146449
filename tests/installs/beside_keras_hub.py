"""Run by the stack that has keras-hub and keras-rs: their models, with features combined."""

import keras
import keras_hub
import keras_rs
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_identical, snapshot
from support.fast_path import rows_seen_by_rules
from talweg.callbacks import KeepCheckpoints, UseAverages
from talweg.optimizers import AdamW, LazyAdam, MovingAverage, SkipNonFinite

pytestmark = pytest.mark.stack
RANDOM = np.random.default_rng(0)
LABELS = np.where(np.arange(16) % 5, RANDOM.normal(size=16), np.nan)[:, None]
ITEMS = 125_000


def check_resuming(new_model, inputs, folder):
    """Two epochs, against one and another after a resume."""

    def train(name, epochs):
        keras.utils.set_random_seed(0)
        model, keeper = new_model(), KeepCheckpoints(folder / name, "loss", keep_best=1)
        arguments = {"initial_epoch": keeper.resume(model), "shuffle": False, "verbose": 0}
        model.fit(inputs, LABELS, 8, epochs, callbacks=[keeper, UseAverages()], **arguments)
        return model

    unbroken = train("unbroken", 2)
    first, second = unbroken.history.history["loss"]
    assert second < first
    train("broken", 1)
    resumed = train("broken", 2)
    assert_identical(*(snapshot(m.weights + m.optimizer.variables) for m in (resumed, unbroken)))


def test_fine_tuning_a_bert(tmp_path):
    def new_model():
        backbone = keras_hub.models.BertBackbone(50, 1, 2, 8, 16, 0.0, max_sequence_length=6)
        model = keras.Model(backbone.input, keras.layers.Dense(1)(backbone.output["pooled_output"]))
        rate = talweg.schedules.LinearWarmup(0.01, 1, 0.005)
        optimizer = SkipNonFinite(MovingAverage(AdamW(rate, global_clipnorm=1.0), 0.5))
        model.compile(optimizer, talweg.losses.IgnoreMissing("mse"))
        return model

    tokens = RANDOM.integers(0, 50, (16, 6), dtype="int32")
    inputs = {"token_ids": tokens, "segment_ids": tokens * 0, "padding_mask": tokens * 0 + 1}
    check_resuming(new_model, inputs, tmp_path)


def test_a_recommender_on_the_fast_path(tmp_path):
    def new_model():
        ids = keras.Input((3,), dtype="int32")
        # On JAX, keras-rs's own table is quick too.
        if BACKEND == "jax":
            vectors = keras_rs.layers.EmbedReduce(ITEMS, 4)(ids)
        else:
            vectors = keras.ops.mean(talweg.layers.SparseEmbedding(ITEMS, 4)(ids), 1)
        model = keras.Model(ids, keras.layers.Dense(1)(keras_rs.layers.FeatureCross()(vectors)))
        model.compile(MovingAverage(LazyAdam(0.01), 0.5), talweg.losses.IgnoreMissing("mse"))
        return model

    with rows_seen_by_rules() as seen:
        check_resuming(new_model, RANDOM.integers(0, ITEMS, (16, 3), dtype="int32"), tmp_path)
    assert seen
    assert ITEMS not in seen
