"""Validating every so many batches, and a signal in the middle of a validation."""

import csv
import math
import os
import signal

import keras
import numpy as np
import pytest
from keras import callbacks

import talweg
from support.arrays import assert_close, assert_identical, snapshot
from support.models import batch_norm_model, data, small_model
from support.processes import start_python
from support.runs import run_in_pieces
from talweg import TalwegWarning
from talweg.callbacks import KeepCheckpoints, needed_by
from talweg.optimizers import SGD, LazyAdam, Monitored, MovingAverage

X, Y = data(28)
HELD_OUT = data(12, seed=2)
ARGUMENTS = {"batch_size": 4, "validation_data": HELD_OUT, "verbose": 0}


@pytest.mark.stack
@pytest.mark.full("tensorflow")
def test_each_score_is_that_of_the_averages_then_and_training_is_not_disturbed(tmp_path):
    def new_model():
        return small_model(MovingAverage(SGD(0.3), 0.5), metrics=["mae"])

    model, keeper = new_model(), KeepCheckpoints(tmp_path, keep_best=2)
    options = {"epochs": 2, "shuffle": False, **ARGUMENTS}
    listed = needed_by(model.optimizer)
    log = keeper.fit(model, X, Y, validate_every=3, restore_best=True, callbacks=listed, **options)
    assert (log.epoch, log.history["batches"]) == ([0, 0, 0, 1, 1, 1], [3, 6, 7, 9, 12, 14])

    plain, scores, weights = new_model(), {}, {}
    for number in range(1, 15):
        rows = slice(4 * ((number - 1) % 7), None)
        plain.train_on_batch(X[rows][:4], Y[rows][:4])
        with plain.optimizer.averaged():
            scores[number] = np.mean((plain.predict_on_batch(HELD_OUT[0]) - HELD_OUT[1]) ** 2)
            weights[number] = snapshot(plain.weights)
    assert_close(log.history["val_loss"], [scores[number] for number in log.history["batches"]])
    ranked = sorted(log.history["batches"], key=scores.get)
    assert [best.step for best in keeper.saver.best()] == ranked[:2]
    assert ranked[0] != 14
    assert_close(model.weights, weights[ranked[0]])
    by_epochs = new_model().fit(X, Y, **options).history
    assert_close([log.history["mae"][place] for place in (2, 5)], by_epochs["mae"])


class Noisy(keras.layers.Layer):
    """It draws in validation too."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal((1,), stddev=0.01, seed=self.seeds)


def with_averages():
    optimizer = Monitored(MovingAverage(LazyAdam(0.1), 0.5))
    return optimizer, needed_by(optimizer)


def with_keras_s_ema():
    optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
    return optimizer, [callbacks.SwapEMAWeights(swap_on_epoch=True)]


@pytest.mark.full
@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("recipe", "every", "stops", "reports"),
    [
        # Within a validation, just before one, after one, and in the one that stops the run.
        (with_averages, 3, [-1, 3, 1, -5, 2, -1], [3, 6, 7, 9, 12]),
        (with_keras_s_ema, 4, [-2, 1, -1, -9], [4, 7, 8, 12, 14]),
        (with_averages, None, [-1, -4, 7, -7], [7, 14, 21, 28, 35]),
    ],
)
def test_a_run_that_is_stopped_around_validations_ends_alike(
    recipe, every, stops, reports, tmp_path
):
    def script(folder, stop):
        optimizer, needed = recipe()
        model = keras.Sequential([*batch_norm_model("sgd", dropout=0.25).layers, Noisy()])
        model.compile(optimizer, "mse", metrics=["mae"])
        listed = [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99),
            callbacks.EarlyStopping(patience=4, min_delta=99),
            callbacks.CSVLogger(folder.with_suffix(".csv")),
        ]
        keeper = KeepCheckpoints(folder, save_format="weights", incremental=True)
        options = {"epochs": 9, "validate_every": every, "callbacks": [stop, *needed, *listed]}
        log = keeper.fit(model, X, Y, **options, **ARGUMENTS)
        ranks = [(best.step, best.score) for best in keeper.saver.best()]
        return snapshot(model.variables + optimizer.variables), log.epoch, log.history, ranks

    (weights, *rest), batches = run_in_pieces(script, tmp_path / "unbroken", [])
    assert len(batches) == reports[-1]
    with open(tmp_path / "unbroken.csv") as file:
        logged = [row.get("batches") for row in csv.DictReader(file)]
    assert logged == [str(count) if every else None for count in reports]
    for later_stops, due in ((stops, batches), ([], [])):
        (resumed, *resumed_rest), seen = run_in_pieces(script, tmp_path / "broken", later_stops)
        assert_identical(resumed, weights)
        assert (resumed_rest, seen) == (rest, due)
    assert (tmp_path / "broken.csv").read_text() == (tmp_path / "unbroken.csv").read_text()


@pytest.mark.full("jax", "tensorflow")
def test_a_schedule_goes_on_after_a_stop_in_an_epoch_s_last_validation(tmp_path):
    def script(folder, stop):
        model = batch_norm_model(
            talweg.optimizers.SGD(talweg.schedules.WarmupCosine(0.1, warmup=2))
        )
        listed = [stop, talweg.callbacks.RunLength()]
        KeepCheckpoints(folder).fit(model, X, Y, epochs=2, callbacks=listed, **ARGUMENTS)
        return snapshot(model.weights)

    unbroken, _ = run_in_pieces(script, tmp_path / "unbroken", [])
    assert_identical(run_in_pieces(script, tmp_path / "broken", [-1])[0], unbroken)


class Scoring(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["own"] = 1.0


@pytest.mark.once
def test_callbacks_of_one_s_own_and_bad_arguments(tmp_path):
    model, scoring = small_model("sgd"), Scoring()

    def fit(folder, listed=(), keep_best=1, monitor="val_loss", **arguments):
        keeper = KeepCheckpoints(tmp_path / folder, monitor, "min", keep_best)
        arguments = ARGUMENTS | {"validate_every": 4, "callbacks": list(listed)} | arguments
        return keeper.fit(model, X, Y, **arguments).history

    with pytest.warns(TalwegWarning, match=r"no column for \['own'\]"):
        history = fit("a", [scoring, callbacks.CSVLogger(tmp_path / "log.csv")], epochs=2)
    assert [math.isnan(each) for each in history["own"]] == [True, False, True, True, False]
    with pytest.raises(ValueError, match="monitor='own'"):
        fit("b", [scoring], monitor="own")
    scoring.at_each_validation = True
    assert fit("c", [scoring], monitor="own")["own"] == [1, 1]
    assert fit("d", epochs=2, validation_freq=2, validate_every=9)["batches"] == [7, 9, 14]
    with pytest.raises(ValueError, match=r"without data to validate on.*validate_every=4"):
        fit("e", validation_data=None)
    with pytest.raises(ValueError, match="validate_every=0"):
        fit("e", validate_every=0)
    with pytest.raises(ValueError, match=r"keep_best=0.*restore_best=True"):
        fit("e", keep_best=0, restore_best=True)


@pytest.mark.once
def test_as_a_plain_callback_it_saves_before_the_validation_ends(tmp_path):
    keeper, saved = KeepCheckpoints(tmp_path), []

    class Signalling(callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            saved.append([latest.step for latest in keeper.saver.latest()])
            if batch == 0:
                signal.raise_signal(signal.SIGUSR1)

    history = small_model("sgd").fit(X, Y, epochs=3, callbacks=[Signalling(), keeper], **ARGUMENTS)
    assert (saved, history.epoch, keeper.preempted) == ([[], [1], [1]], [0], True)
    assert len(keeper.saver.best()) == 1
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


@pytest.mark.full
@pytest.mark.backend("torch")  # the threads of the others make a fork unsafe
@pytest.mark.parametrize(
    ("kind", "number"), [("PyDataset", signal.SIGUSR1), ("DataLoader", signal.SIGTERM)]
)
def test_a_signal_that_reaches_the_workers_first_still_saves(kind, number, tmp_path):
    program = """
        import multiprocessing, os, subprocess, time, talweg, keras, torch
        from support.models import data, small_model
        kind, number = os.environ["PLAN"].split()
        x, y = data(400)
        os.setpgrp()

        class Batches(keras.utils.PyDataset):
            num_batches = 100
            def __getitem__(self, index):
                return x[4 * index :][:4], y[4 * index :][:4]

        def signal_all(batch, logs):
            if batch == 1:
                for worker in multiprocessing.active_children():
                    subprocess.run(f"kill -{number} {worker.pid}", shell=True, check=True)
                    print("signalled a worker", flush=True)
                time.sleep(0.5)
            if batch == 39:  # beyond what they had read ahead
                os.killpg(0, int(number))

        batches = Batches(workers=2, use_multiprocessing=True)
        if kind == "DataLoader":
            batches = torch.utils.data.DataLoader(list(zip(x, y)), 4, num_workers=2)
        listed = [keras.callbacks.LambdaCallback(on_train_batch_end=signal_all)]
        keeper = talweg.callbacks.KeepCheckpoints("run", "loss")
        keeper.fit(small_model("sgd"), batches, callbacks=listed, verbose=2)
    """
    with start_python(program, tmp_path, PLAN=f"{kind} {int(number)}") as process:
        try:  # the pipes close only once the workers have ended too
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == -number, errors
    assert output.count("signalled a worker") == 2
    assert f"{number.name}: saved" in output
    assert "after batch 40 of epoch 1" in output
    assert len(os.listdir(tmp_path / "run")) > 1
