"""`LogOptimizer` in `fit`. Here a batch's gradient is its input, whatever the weight."""

import csv
import importlib.util
import signal

import keras
import numpy as np
import pytest
from keras import callbacks

from support.arrays import BACKEND, assert_close
from support.catalogue import cases, in_full, wrap
from support.models import data, small_model
from talweg import TalwegWarning
from talweg._core import keras_versions
from talweg.callbacks import KeepCheckpoints, LogOptimizer
from talweg.optimizers import SGD, LazyAdam, LossScaleOptimizer, Monitored, Partition, SkipNonFinite

HALVING = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
NAN = float("nan")


@keras.saving.register_keras_serializable("tests")
def prediction(labels, predictions):
    return predictions


def new_model(optimizer, is_built=True, **arguments):
    is_unsupported = BACKEND == "torch" and keras_versions.VERSION < (3, 16)
    if is_unsupported and arguments.get("steps_per_execution", 1) > 1:
        pytest.skip("Keras has no `steps_per_execution` on torch yet")
    layers = [keras.Input((1,))] * is_built + [keras.layers.Dense(1, None, False, "zeros")]
    model = keras.Sequential(layers)
    model.compile(optimizer, prediction, **arguments)
    return model


def examples(gradients):
    return np.array(gradients, "float32")[:, None], np.zeros((len(gradients), 1), "float32")


def fit(model, gradients, listed, verbose=0, **arguments):
    x, y = examples(gradients)
    return model.fit(x, y, 1, callbacks=listed, shuffle=False, verbose=verbose, **arguments).history


class Batches(callbacks.Callback):
    def __init__(self, async_safe=False):
        self.logs, self.async_safe = {}, async_safe

    def on_train_batch_end(self, batch, logs=None):
        self.logs[batch] = dict(logs)

    def of(self, name):
        return [logs[name] for _, logs in sorted(self.logs.items())]


@pytest.mark.stack
@pytest.mark.parametrize(
    ("options", "in_threads"),
    [({}, True), in_full({"run_eagerly": True}, False), in_full({"is_built": False}, False)],
)
def test_callbacks_ahead_of_it_see_the_entries(options, in_threads, tmp_path, capsys):
    model, batches = new_model(Monitored(SGD(HALVING)), **options), Batches(in_threads)
    listed = [batches, callbacks.CSVLogger(tmp_path / "log.csv"), callbacks.History()]
    history = fit(
        model, [1, -2, 6], [*listed, LogOptimizer()], 1, epochs=2, validation_data=examples([1])
    )
    assert history.keys() == {"loss", "val_loss", "learning_rate", "gradient_norm"}
    assert_close([batches.of("gradient_norm"), history["gradient_norm"]], [[1, 2, 6], [3, 3]])
    assert_close([batches.of("learning_rate")], [[2**-4, 2**-5, 2**-6]])
    assert_close([history["learning_rate"]], [[2**-3, 2**-6]])
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["gradient_norm"]) for row in rows] == history["gradient_norm"]
    assert "gradient_norm: 3.0000" in capsys.readouterr().out.split("\r")[-1]


@pytest.mark.full
@pytest.mark.parametrize("name", ["steps_per_execution", "gradient_accumulation_steps"])
def test_the_mean_is_over_the_epoch_s_updates(name):
    if name == "steps_per_execution":
        model, expected = new_model(Monitored(SGD()), steps_per_execution=4), [4, 1]
    else:
        model, expected = new_model(Monitored(SGD(gradient_accumulation_steps=2))), [10 / 3, 1]
    log = LogOptimizer()
    histories = [fit(model, gradients, [log]) for gradients in ([1, 3, -2, 6, 4, 8], [1, 1])]
    assert_close([history["gradient_norm"][0] for history in histories], expected)


SCALER = {"initial_scale": 8.0, "dynamic_growth_steps": 2}
SKIPPING = {
    "above": lambda: SkipNonFinite(Monitored(SGD())),
    "beneath": lambda: Monitored(SkipNonFinite(SGD())),
    "scaler": lambda: LossScaleOptimizer(Monitored(SGD()), **SCALER),
    "both": lambda: LossScaleOptimizer(SkipNonFinite(Monitored(SGD())), 2.0, 2),
    "Keras's scaler": lambda: keras.optimizers.LossScaleOptimizer(Monitored(SGD()), **SCALER),
}
WITH_GAPS = [1, NAN, 2, 3, np.inf, NAN, 6]


@pytest.mark.in_turn
@pytest.mark.stack
@pytest.mark.parametrize("per_execution", [1, in_full(3)])
@pytest.mark.parametrize("make", cases(SKIPPING, quick={"Keras's scaler"}))
def test_skipped_steps_are_counted_and_left_out_of_the_mean(make, per_execution):
    model, batches = new_model(make(), steps_per_execution=per_execution), Batches(True)
    history = fit(model, WITH_GAPS, [LogOptimizer(), batches], epochs=2)
    assert_close([history["gradient_norm"], history["skipped_steps"]], [[3, 3], [3, 6]])
    assert batches.of("skipped_steps") == (
        [3, 4, 4, 4, 5, 6, 6] if per_execution == 1 else [4, 6, 6]
    )
    if getattr(model.optimizer, "initial_scale", None) == 8:
        assert history["loss_scale"] == [2, 1]
    assert ("loss_scale" in history) == hasattr(model.optimizer, "initial_scale")


@pytest.mark.full
def test_an_epoch_without_an_update_has_no_mean():
    history = fit(new_model(SKIPPING["beneath"]()), [NAN], [LogOptimizer()])
    assert np.isnan(history["gradient_norm"]).all()


@pytest.mark.full
@pytest.mark.usefixtures("mixed_float16")
def test_the_scaler_that_keras_adds():
    history = fit(new_model(Monitored("sgd")), [4, 0.5, 0.25], [LogOptimizer()])
    assert_close([history[name] for name in ("skipped_steps", "loss_scale")], [[1], [2**14]])
    assert_close([history["gradient_norm"]], [[0.375]])


@pytest.mark.full
def test_tables_and_a_fixed_loss_scale():
    (x, y), batches = data(8), Batches()
    model = small_model(wrap("MovingAverage-Monitored", LazyAdam(loss_scale_factor=4)))
    model.fit(x, y, 4, shuffle=False, verbose=0, callbacks=[batches, LogOptimizer()])
    assert batches.of("touched_rows") == [len(np.unique(ids)) for ids in np.split(x, 2)]
    assert batches.of("loss_scale") == [4, 4]


@pytest.mark.full
@pytest.mark.parametrize("order", [1, -1])
def test_beside_a_callback_that_logs_and_sets_the_rate(order):
    plateau = callbacks.ReduceLROnPlateau("gradient_norm", 0.5, patience=1, mode="min")
    history = fit(new_model(Monitored(SGD(1.0))), [1], [plateau, LogOptimizer()][::order], epochs=4)
    assert history["learning_rate"] == [1, 1, 0.5, 0.25]


@pytest.mark.backend("tensorflow")
@pytest.mark.stack
@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("tensorboard"), reason="needs TensorBoard")
def test_tensorboard(tmp_path):
    import tensorflow as tf

    fit(new_model(Monitored("sgd")), [1, 3], [callbacks.TensorBoard(tmp_path), LogOptimizer()])
    written = {
        value.tag: tf.make_ndarray(value.tensor)
        for path in tmp_path.glob("train/events*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert written["epoch_gradient_norm"] == 2


class Failing(callbacks.Callback):
    def __init__(self, fail):
        self.fail, self.count = fail, 0

    def on_train_batch_begin(self, batch, logs=None):
        self.count += 1
        if self.count == 3:
            self.fail()


@pytest.mark.full
@pytest.mark.parametrize("name", ["scaler", "Keras's scaler"])
def test_a_run_that_is_resumed_within_an_epoch(name, tmp_path):
    def run(folder, *listed):
        keeper, listed = KeepCheckpoints(tmp_path / folder, keep_best=0), [*listed, LogOptimizer()]
        arguments = {"batch_size": 1, "epochs": 2, "shuffle": False, "verbose": 0}
        model = new_model(SKIPPING[name]())
        history = keeper.fit(model, *examples(WITH_GAPS), callbacks=listed, **arguments).history
        return {key: values for key, values in history.items() if key != "loss"}

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run("broken", Failing(lambda: signal.raise_signal(signal.SIGINT)))
    signal.signal(signal.SIGINT, previous)
    resumed = run("broken")
    assert resumed == run("whole")
    assert_close([resumed["gradient_norm"], resumed["skipped_steps"]], [[3, 3], [3, 6]])


@pytest.mark.full
def test_nothing_is_left_behind(tmp_path):
    model = new_model(Monitored(SGD()))
    fit(model, [1], [LogOptimizer()])
    step = model.train_function
    with pytest.raises(ZeroDivisionError):
        fit(model, [1, 2, 3], [LogOptimizer(), Failing(lambda: 1 / 0)])
    model.save(tmp_path / "model.keras")
    assert fit(model, [1], []).keys() == {"loss"}
    assert model.train_function is step
    assert fit(keras.saving.load_model(tmp_path / "model.keras"), [5], [LogOptimizer()])[
        "gradient_norm"
    ] == [5]


@pytest.mark.backend("jax")
@pytest.mark.full
def test_the_state_stays_within_jax_s_fit():
    class Peeking(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(model.weights[0]._value)

    model, seen = new_model(Monitored(SGD())), []
    fit(model, [1, 2], [LogOptimizer(), Peeking()])
    assert seen == [None, None]


@pytest.mark.full
def test_a_metric_of_the_same_name_is_not_replaced_in_silence():
    model = new_model(Monitored(SGD()), metrics=[keras.metrics.MeanSquaredError("gradient_norm")])
    with pytest.warns(TalwegWarning, match=r"own log entries \['gradient_norm'\]"):
        assert fit(model, [3], [LogOptimizer()])["gradient_norm"] == [3]


@pytest.mark.parametrize("make", [SGD, lambda: Partition({}, Monitored(SGD()))])
def test_it_asks_for_monitored(make):
    with pytest.raises(ValueError, match=r"Compile with `Monitored\(optimizer\)`"):
        fit(new_model(make()), [1], [LogOptimizer()])
