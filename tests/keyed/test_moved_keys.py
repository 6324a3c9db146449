"""Loads that must keep each row with its key."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, snapshot
from support.keyed import drifting, keyed_model, vectors_by_key
from talweg.checkpoints import ModelSaver
from talweg.optimizers import AdamW, MovingAverage

X, Y = drifting()


def new_model(capacity):
    rule = AdamW(0.1, weight_decay=0.0, lazy=True, catch_up=True, gradient_accumulation_steps=5)
    return keyed_model(MovingAverage(rule, 0.5), capacity, admit_after=2)


def train(model, x=X, y=Y):
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)


@pytest.mark.parametrize("capacity", [100, 300, 81])
def test_with_another_capacity_it_trains_on_as_the_old_table_would(capacity, tmp_path, monkeypatch):
    monkeypatch.setattr(talweg._core.notices, "LARGE_TABLE_SIZE", 1)  # so that rows are logged
    old, new, saver = new_model(90), new_model(capacity), ModelSaver(tmp_path)
    train(old)
    train(new, *drifting(16, first=1000))
    report = saver.warm_start(new, saver.save_latest(old, 1))
    layers = [model.get_layer("items") for model in (old, new)]
    assert report.moved[layers[1].embeddings.path] == layers[0].usage().size + 2
    assert layers[1].usage()[1:] == layers[0].usage()[1:]
    known = talweg.keys(np.resize(layers[0].keys_and_vectors()[0][:9], 32))
    predictions = []
    for model in (old, new):
        train(model, known, Y[:32])
        with model.optimizer.averaged():
            predictions.append(model.predict(X, verbose=0))
    assert_close(*predictions)
    ours, theirs = (sorted(vectors_by_key(layer).items()) for layer in layers)
    assert_close([vector for _, vector in ours], [vector for _, vector in theirs])


def test_in_a_smaller_table_the_keys_seen_last_stay(tmp_path):
    old, new, saver = keyed_model("sgd", 100), keyed_model("sgd", 16), ModelSaver(tmp_path)
    for first in range(0, 40, 8):
        old(talweg.keys(range(first, first + 8)), training=True)
    with pytest.warns(talweg.TalwegWarning, match="no room for 24 of the checkpoint's keys"):
        saver.warm_start(new, saver.save_latest(old, 1))
    before = vectors_by_key(old.get_layer("items"))
    assert vectors_by_key(new.get_layer("items")) == {key: before[key] for key in range(24, 40)}
    assert new.get_layer("items").usage()[:5] == (16, 16, 40, 0, 24)


def test_rows_never_pass_between_a_keyed_and_a_plain_table(tmp_path):
    ids = keras.Input((), dtype="int32")
    table, head = keras.layers.Embedding(50, 3, name="items"), keras.layers.Dense(1, name="head")
    models = keras.Model(ids, head(table(ids))), keyed_model("sgd", 32)
    for step, (source, target) in enumerate([models, models[::-1]]):
        before, saver = snapshot(target.get_layer("items").weights), ModelSaver(tmp_path)
        report = saver.warm_start(target, saver.save_latest(source, step))
        assert_identical(snapshot(target.get_layer("items").weights), before)
        assert target.get_layer("items").embeddings.path in report.left


def test_a_mean_of_checkpoints_needs_the_same_keys(tmp_path):
    model, saver = keyed_model("sgd", 16), ModelSaver(tmp_path, keep_latest=3)
    layer = model.get_layer("items")
    for step, ids in enumerate([[1, 2], [2], [3]]):
        model(talweg.keys(ids), training=True)
        layer.embeddings.assign(np.full(layer.embeddings.shape, step))
        saver.save_latest(model, step)
    with pytest.raises(ValueError, match="1 rows of 'items' do not have the same keys"):
        saver.average(model, saver.latest())
    saver.average(model, saver.latest()[1:])
    assert vectors_by_key(layer) == {1: [0.5] * 3, 2: [0.5] * 3}


def test_a_file_of_what_was_trained_has_the_keys(tmp_path):
    old, new, saver = keyed_model("sgd"), keyed_model("sgd"), ModelSaver(tmp_path / "run")
    old(talweg.keys([1, 2]), training=True)
    saver.export(saver.save_latest(old, 1), tmp_path / "a.trained.h5", trained_only=True)
    talweg.checkpoints.load_trained(new, tmp_path / "a.trained.h5")
    assert_identical(snapshot(new.weights), snapshot(old.weights))
