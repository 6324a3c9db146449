"""Keyed tables in `fit`, in files, and in serving."""

import warnings

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, ON_CPU, assert_close, assert_identical, snapshot, to_numpy
from support.keyed import drifting, keyed_model, rows_of, vectors_by_key
from support.processes import run_python
from support.raw_kernels import HAS_KERNELS
from talweg.callbacks import EvictRows, KeepCheckpoints, UseAverages
from talweg.layers import KeyedEmbedding
from talweg.optimizers import AdamW, LazyAdam, MovingAverage

X, Y = drifting()


@pytest.mark.stack
def test_it_trains_as_an_embedding_with_a_full_vocabulary_does_and_predicts_without_a_change():
    model = keyed_model(LazyAdam(0.1), 100)
    layer, start = model.get_layer("items"), model.get_weights()[0]
    model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    ((_, path, _),) = model.optimizer.table_paths()
    assert path == ("kernel" if HAS_KERNELS and ON_CPU else "rows")
    rows = to_numpy(layer.rows_of(X)).astype("int32")
    plain = keras.Sequential([keras.Input((), dtype="int32")])
    plain.add(keras.layers.Embedding(*start.shape, weights=start))
    plain.add(keras.layers.Dense(1, kernel_initializer="ones"))
    plain.compile(LazyAdam(0.1), "mse")
    plain.fit(rows, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    before, unknown = snapshot(model.weights), talweg.keys(["never", "seen"])
    assert_close(model.predict(X, verbose=0), plain.predict(rows, verbose=0))
    assert_close(model.predict(unknown, verbose=0), plain.predict(np.full(2, 100), verbose=0))
    model.evaluate(unknown, Y[:2], verbose=0)
    assert_identical(snapshot(model.weights), before)


class Towers(keras.Model):
    """As keras-rs's examples are written: nothing passes `training`."""

    def __init__(self):
        super().__init__()
        self.users, self.items = (KeyedEmbedding(64, 3, name=n) for n in ("users", "items"))

    def build(self, shape):
        self.users.build()
        self.items.build()

    def call(self, users):
        return self.users(users)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean((y_pred - self.items(y)) ** 2)


@pytest.mark.full("jax", "tensorflow")
def test_keys_are_admitted_where_keras_passes_no_training_flag_but_not_by_a_frozen_layer():
    model, keys = Towers(), talweg.keys(range(40))
    model.compile(LazyAdam())
    held_out = keys[20:], keys[20:]
    model.fit(
        keys[:8], keys[8:16], 4, validation_data=held_out, callbacks=[EvictRows(1)], verbose=0
    )
    model.predict(keys, verbose=0)
    assert sorted(vectors_by_key(model.users)) == list(range(8))
    assert sorted(vectors_by_key(model.items)) == list(range(8, 16))
    model.users.trainable = False
    model.compile(LazyAdam())
    evict = EvictRows(idle_steps=0)
    logs = model.fit(*held_out, 4, callbacks=[evict], verbose=0).history
    assert sorted(vectors_by_key(model.users)) == list(range(8))
    assert (logs["items_size"], logs["items_evicted"], logs["users_evicted"]) == ([20], [8], [0])


@pytest.mark.full("jax", "tensorflow")
def test_a_full_table_warns_once_and_not_again_for_loaded_refusals(tmp_path):
    model = keyed_model(LazyAdam(), 16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert sum("'items' has no room" in str(each.message) for each in caught) == 1
    talweg.checkpoints.ModelSaver(tmp_path).save_latest(model, 1)
    again = keyed_model(LazyAdam(), 16)
    talweg.checkpoints.ModelSaver(tmp_path).resume(again)
    again.fit(X[:8], Y[:8], batch_size=8, verbose=0)
    assert again.get_layer("items").usage().refused == model.get_layer("items").usage().refused > 0


class Killed(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == (1, 7):
            raise KeyboardInterrupt


@pytest.mark.full("jax", "tensorflow")
def test_a_run_with_evictions_and_deltas_resumes_exactly_and_is_saved_whole(tmp_path):
    def run(folder, *more):
        rule = AdamW(0.1, weight_decay=0.1, lazy=True, catch_up=True, gradient_accumulation_steps=3)
        model = keyed_model(MovingAverage(rule, 0.5), 32, admit_after=2)
        keeper = KeepCheckpoints(tmp_path / folder, "loss", save_freq=5, incremental=True)
        callbacks = [UseAverages(), EvictRows(2, keep_free=0.6), *more]
        return model, keeper.fit(
            model, X, Y, batch_size=8, epochs=3, callbacks=callbacks, verbose=0
        )

    unbroken, history = run("unbroken")
    assert history.history["items_evicted"][0] > 0
    with pytest.raises(KeyboardInterrupt):
        run("broken", Killed())
    resumed, resumed_history = run("broken")
    assert resumed_history.history == history.history
    unbroken.save(tmp_path / "model.keras")
    for model in (resumed, keras.saving.load_model(tmp_path / "model.keras")):
        assert_identical(snapshot(model.weights), snapshot(unbroken.weights))
        assert_identical(*(snapshot(each.optimizer.variables) for each in (model, unbroken)))


@pytest.mark.full("jax", "tensorflow")
def test_evictions_follow_the_batches_when_several_run_at_once():
    ends = []
    for stride in (1, 2):
        model = keyed_model(LazyAdam(0.1), compiling={"steps_per_execution": stride})
        model.fit(X, Y, 8, shuffle=False, callbacks=[EvictRows(4, keep_free=0.75)], verbose=0)
        ends.append(model.get_layer("items").usage())
    assert ends[0] == ends[1]
    assert ends[0].evicted > 0


def test_the_callback_names_what_it_cannot_find():
    with pytest.raises(ValueError, match=r"\['items'\].*layers='itmes'"):
        keyed_model("sgd").fit(X, Y, callbacks=[EvictRows(layers=["itmes"])], verbose=0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="finds no `KeyedEmbedding`"):
        model.fit(X, Y, callbacks=[EvictRows()], verbose=0)


SERVE = {
    "tf_saved_model": """
        import sys, numpy as np, tensorflow as tf
        loaded = tf.saved_model.load("export")
        np.save("served.npy", loaded.serve(np.load("keys.npy")))
        assert "talweg" not in sys.modules
    """,
    "torch": """
        import sys, numpy as np, torch
        served = torch.export.load("export.pt2").module()(torch.from_numpy(np.load("keys.npy")))
        np.save("served.npy", served.detach().numpy())
        assert "talweg" not in sys.modules
    """,
}


@pytest.mark.filterwarnings("ignore:Model doesn't support `jit_compile=True`")
def test_asking_for_compilation_changes_no_number():
    models = [keyed_model(LazyAdam(0.1), compiling={"jit_compile": x}) for x in ("auto", True)]
    for model in models:
        model.fit(X[:16], Y[:16], 8, shuffle=False, verbose=0)
    assert_identical(models[1].get_weights(), models[0].get_weights())


@pytest.mark.full
@pytest.mark.cpu
def test_an_export_serves_without_talweg(tmp_path):
    model = keyed_model(LazyAdam(0.1), 100, padding_key=0)
    model.fit(X, Y, verbose=0)
    keys = np.concatenate([X[:5], talweg.keys([0, 1])])
    np.save(tmp_path / "keys.npy", keys)
    if BACKEND == "torch":
        import torch

        program = torch.export.export(model, (torch.from_numpy(keys),), strict=False)
        torch.export.save(program, tmp_path / "export.pt2")
        run_python(SERVE["torch"], tmp_path)
    else:
        model.export(str(tmp_path / "export"), verbose=False)
        run_python(SERVE["tf_saved_model"], tmp_path, absent={"jax", "torch"}, XLA_FLAGS="")
    assert_close(np.load(tmp_path / "served.npy"), model.predict(keys, verbose=0))
    assert (rows_of(model.get_layer("items"), [0, 1]) == -1).all()
