"""`KeepCheckpoints.fit` ends as an unbroken run does, wherever it is stopped."""

import signal

import keras
import numpy as np
import pytest
from keras import callbacks

from support.arrays import BACKEND, assert_close, assert_identical, snapshot
from support.catalogue import in_full, wrap
from support.models import batch_norm_model, data, small_model
from support.processes import start_python
from support.runs import Stop, ctrl_c_heeded, interrupted, run_in_pieces
from talweg import TalwegWarning
from talweg.callbacks import AdvanceEpoch, KeepCheckpoints, UseAverages
from talweg.optimizers import SGD, EpochAdam, LazyAdam
from talweg.resuming import callback_state

X, Y = data(22)


class Counting(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.state = {"epochs": (), 7: np.zeros(2), "draws": []}

    def on_epoch_begin(self, epoch, logs=None):
        self.state["epochs"] += (epoch,)
        self.state["draws"].append(np.random.rand())
        self.state[7] += 1

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        in_full({}, [3, 2, 1, 5, 6]),
        pytest.param(
            {"incremental": True, "background": True}, [12], marks=pytest.mark.full("tensorflow")
        ),
    ],
)
def test_callbacks_metrics_and_history_go_on_and_an_ended_run_returns(options, stops, tmp_path):
    def script(folder, stop):
        optimizer = wrap("MovingAverage", LazyAdam(0.5))
        model = batch_norm_model(optimizer, dropout=0.25, metrics=["mae"])
        listed = [
            callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=99),
            callbacks.EarlyStopping(patience=3, min_delta=99, restore_best_weights=True),
            callbacks.CSVLogger(folder.with_suffix(".csv")),
            UseAverages(),
            counting := Counting(),
        ]
        log = KeepCheckpoints(folder, **options).fit(
            model, X, Y, batch_size=4, epochs=9, validation_split=0.1, callbacks=[stop, *listed]
        )
        weights = snapshot(model.variables + optimizer.variables)
        return weights, log.epoch, log.history, repr(counting.state)

    (weights, *rest), batches = run_in_pieces(script, tmp_path / "unbroken", [])
    assert rest[0] == [0, 1, 2, 3]
    assert_close([rest[1]["learning_rate"][-1]], [0.5 * 0.9**4 * 0.5])
    for later_stops, due in ((stops, batches), ([], [])):
        (resumed, *resumed_rest), seen = run_in_pieces(script, tmp_path / "broken", later_stops)
        assert_identical(resumed, weights)
        assert (resumed_rest, seen) == (rest, due)
    assert (tmp_path / "broken.csv").read_text() == (tmp_path / "unbroken.csv").read_text()


class Halving(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])


@pytest.mark.stack
def test_an_unbuilt_model_with_plain_dropout_a_hook_that_assigns_and_a_longer_run(tmp_path):
    def script(folder, stop, epochs=3):
        model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        model.compile(EpochAdam(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)), "mse")
        arguments = {
            "batch_size": 4,
            "epochs": epochs,
            "callbacks": [stop, AdvanceEpoch(), Halving()],
        }
        KeepCheckpoints(folder, "loss").fit(model, X / 30, Y, **arguments)
        return snapshot(model.weights + model.optimizer.variables)

    expected, _ = run_in_pieces(script, tmp_path / "unbroken", [])
    run_in_pieces(lambda *given: script(*given, epochs=2), tmp_path / "broken", [8])
    assert_identical(run_in_pieces(script, tmp_path / "broken", [])[0], expected)


@pytest.mark.full
def test_without_shuffling_it_is_keras_s_own_fit(tmp_path):
    arguments = {"epochs": 2, "batch_size": 4, "validation_split": 0.25, "shuffle": False}
    arguments |= {"sample_weight": np.linspace(0, 1, 22), "verbose": 0}
    ours, theirs = small_model("adam"), small_model("adam")
    history = KeepCheckpoints(tmp_path).fit(ours, X, Y.astype("float64"), **arguments).history
    assert history == theirs.fit(X, Y, **arguments).history
    assert_identical(ours.weights, theirs.weights)


@pytest.mark.full
def test_frames_several_outputs_and_text(tmp_path):
    pandas = pytest.importorskip("pandas")
    x = {"frame": pandas.DataFrame({"a": Y[:, 0].astype("float64"), "b": Y[:, 0] > 0})}
    inputs = {"frame": keras.Input((2,), name="frame")}
    hidden = inputs["frame"]
    if BACKEND == "tensorflow":
        x["text"], inputs["text"] = (
            np.array(["a", "b"] * 11, object),
            keras.Input((), dtype="string", name="text"),
        )
        words = keras.layers.StringLookup(vocabulary=["a"], output_mode="one_hot")(inputs["text"])
        hidden = keras.layers.Concatenate()([hidden, keras.ops.cast(words, "float32")])
    model = keras.Model(inputs, [keras.layers.Dense(1)(hidden) for _ in "ab"])
    model.compile(SGD(0.0), ["mse", "mae"])
    y, arguments = [Y, pandas.Series(Y[:, 0])], {"validation_split": 0.25, "verbose": 0}
    ours = KeepCheckpoints(tmp_path).fit(model, x, y, **arguments).history
    assert_close(ours.values(), model.fit(x, y, **arguments).history.values())


@pytest.mark.once
@pytest.mark.full
def test_real_signals_end_the_process_and_a_kill_loses_nothing(tmp_path):
    program = """
        import os, signal, sys, talweg, keras, numpy as np
        from support.models import data, small_model
        keras.utils.set_random_seed(0)
        folder, at, number = os.environ["PLAN"].split()
        schedule = keras.optimizers.schedules.CosineDecay(0.1, 12)
        model = small_model(talweg.optimizers.LazyAdam(schedule))
        batches = iter(range(1, 99))
        stop = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: (
            next(batches) == int(at) and os.kill(os.getpid(), int(number))
        ))
        keeper = talweg.callbacks.KeepCheckpoints(folder, "loss", save_freq=2, incremental=True)
        keeper.fit(model, *data(), batch_size=4, epochs=2, callbacks=[stop], verbose=0)
        print(int(model.optimizer.iterations), model.get_weights()[0].tobytes().hex())
    """

    def start(folder, at=0, number=0):
        with start_python(program, tmp_path, PLAN=f"{folder} {at} {int(number)}") as process:
            output, errors = process.communicate(timeout=300)
        assert process.returncode <= 0, errors
        return output, process.returncode

    assert start("broken", 3, signal.SIGTERM) == ("", -signal.SIGTERM)
    assert start("broken", 7, signal.SIGKILL) == ("", -signal.SIGKILL)
    output, status = start("broken")
    assert (output, status) == start("unbroken")
    assert output.startswith("12 ")


@pytest.mark.once
def test_what_a_run_refuses_or_warns_of(tmp_path):
    model, keeper = small_model("sgd"), KeepCheckpoints(tmp_path, "loss")
    with pytest.raises(TypeError, match=r"takes arrays.*range"):
        keeper.fit(model, range(3))
    with pytest.raises(TypeError, match="epoch"):
        keeper.fit(model, X, Y, epoch=3)
    with pytest.raises(ValueError, match="keep_latest=0"):
        KeepCheckpoints(tmp_path, keep_latest=0).fit(model, X, Y)
    with interrupted():
        keeper.fit(model, X, Y, batch_size=4, callbacks=[Stop(2)])
    with pytest.raises(
        ValueError, match=r"epoch of 6, and now an epoch has 3, as `batch_size` was"
    ):
        keeper.fit(model, X, Y, batch_size=8)
    with ctrl_c_heeded():
        with pytest.warns(TalwegWarning, match="The data differs"):
            keeper.fit(model, X, Y + 1, batch_size=4)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.once
def test_a_checkpoint_sets_only_the_attributes_that_a_callback_saves():
    listed = [keras.callbacks.ModelCheckpoint("best.keras")]
    states = callback_state.get_states(listed)
    states["ModelCheckpoint"]["attributes"]["filepath"] = "elsewhere.keras"
    with pytest.raises(ValueError, match=r"does not save: \['filepath'\]"):
        callback_state.set_states(listed, states)
    assert listed[0].filepath == "best.keras"
