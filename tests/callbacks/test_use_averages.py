"""Averages in `fit`, and batch-norm statistics to go with them."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_close, assert_identical, snapshot
from support.catalogue import in_full
from support.models import batch_norm_model, data, fit, small_model
from talweg import TalwegWarning, refresh_batch_norm
from talweg.callbacks import UseAverages
from talweg.optimizers import SGD, SWA, ExponentialMovingAverage, LazyAdam, MovingAverage

VALIDATION = data(8, seed=5)


def averaging():
    return MovingAverage(LazyAdam(0.1), 0.75)


def averages_after(epochs):
    """From a run that never swaps."""
    model = small_model(averaging())
    fit(model, epochs=epochs)
    return model.optimizer.averages()


def test_validation_sees_the_averages_and_a_second_fit_goes_on():
    model = small_model(averaging())
    for epochs in (1, 2):
        weights = fit(model, validation_data=VALIDATION, callbacks=[UseAverages()])
        assert_close(weights, averages_after(epochs))
        score = model.history.history["val_loss"][-1]
        assert score == pytest.approx(model.evaluate(*VALIDATION, batch_size=4, verbose=0))


@pytest.mark.in_turn
@pytest.mark.parametrize("validation", [VALIDATION, in_full(None)], ids=["validated", "not"])
@pytest.mark.parametrize("order", [1, in_full(-1)])
@pytest.mark.full("tensorflow")
def test_with_early_stopping_and_checkpoints_in_any_order(order, validation, tmp_path):
    monitor = "loss" if validation is None else "val_loss"
    callbacks = [
        # No later epoch improves by this much, so the first is the best.
        keras.callbacks.EarlyStopping(monitor, 100, 1, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        UseAverages(),
    ]
    model = small_model(averaging())
    weights = fit(model, epochs=9, validation_data=validation, callbacks=callbacks[::order])
    assert_close(weights, averages_after(1))

    loaded = keras.saving.load_model(tmp_path / "2.keras")
    if validation:
        score = loaded.evaluate(*validation, batch_size=4, verbose=0)
        assert score == pytest.approx(model.history.history["val_loss"][1])
    assert_close(fit(loaded, callbacks=[UseAverages()]), averages_after(3))


def test_a_stop_within_an_epoch_ends_on_the_averages():
    model = small_model(averaging())
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 2)
    )
    reference = small_model(averaging())
    fit(reference, steps_per_epoch=3)
    assert_close(fit(model, callbacks=[UseAverages(), stop]), reference.optimizer.averages())


def test_after_ctrl_c_the_next_fit_goes_on_from_the_live_weights():
    class Interrupt(keras.callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    model = small_model(averaging())
    with pytest.raises(KeyboardInterrupt):
        fit(model, validation_data=VALIDATION, callbacks=[UseAverages(), Interrupt()])
    assert_close(fit(model, callbacks=[UseAverages()]), averages_after(2))


def test_evaluate_swaps_for_the_call_alone():
    model = small_model(averaging())
    live = fit(model)
    score = model.evaluate(*VALIDATION, verbose=0, callbacks=[UseAverages()])
    assert_identical(model.weights, live)
    with model.optimizer.averaged():
        assert score == pytest.approx(model.evaluate(*VALIDATION, verbose=0))


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
def test_what_use_averages_cannot_do_is_said():
    with pytest.raises(ValueError, match="needs an averaging optimizer"):
        fit(small_model("adam"), callbacks=[UseAverages()])
    with pytest.raises(ValueError, match="cannot be an iterator"):
        UseAverages(iter([]))
    with pytest.warns(TalwegWarning, match="List it before the other callbacks"):
        small_model(averaging()).fit(
            (data() for _ in range(2)), verbose=0, callbacks=[UseAverages()]
        )


@pytest.mark.full("tensorflow")
def test_statistics_are_refreshed_for_the_averages_and_restored_for_training(tmp_path):
    model, plain = batch_norm_model(averaging(), 0.25), batch_norm_model(averaging(), 0.25)
    averaged = fit(model, epochs=2, callbacks=[UseAverages(refresh_data=data())])
    live = fit(plain, epochs=2)
    plain.optimizer.swap_weights()
    refresh_batch_norm(plain, data(), verbose=0)
    assert_close(averaged, plain.weights, atol=1e-5)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.optimizer.follow(loaded)
    loaded.optimizer.swap_weights()
    assert_close(loaded.weights, live, atol=1e-5)


@pytest.mark.full("tensorflow")
def test_averaging_non_trainable_weights(tmp_path):
    def new_model():
        return batch_norm_model(ExponentialMovingAverage(LazyAdam(0.1), False, 0.5, 1, False))

    with pytest.warns(TalwegWarning, match="UseAverages"):
        fit(new_model())

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            means.append(self.model.get_layer("norm").moving_mean.numpy().copy())

    means, model = [], new_model()
    fit(model, callbacks=[Record(), UseAverages()])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, callbacks=[Record(), UseAverages()])
    expected = sum(0.5 ** (len(means) - i) * mean for i, mean in enumerate(means))
    assert_close([model.get_layer("norm").moving_mean], [expected])
    model.optimizer.swap_weights()
    assert_identical([model.get_layer("norm").moving_mean], means[-1:])


def ended_after(updates, optimizer):
    """Only the count matters, so `fit` takes just the last step."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", run_eagerly=True, jit_compile=False)
    optimizer.build(model.trainable_variables)
    optimizer.iterations.assign_add(updates - 1)
    model.fit(np.ones((1, 1)), np.ones(1), callbacks=[UseAverages()], verbose=0)


def having_trained(updates):
    (optimizer := SGD()).iterations.assign(updates)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MovingAverage(SGD(), 0.99), f"60 updates, {0.99**60:.0%} .* untrained .* 0.926,"),
        (lambda: MovingAverage(having_trained(900)), f"60 updates, {0.99**60:.0%} .* untrained"),
        (lambda: MovingAverage(SGD(), num_updates=290), f"{0.97**60:.0%} of"),
        (lambda: MovingAverage(SGD(), start_step=5), f"{0.99**55:.0%} .* after update 5"),
        (lambda: ExponentialMovingAverage(SGD(), dynamic_decay=False), f"{0.99**60:.0%} .* zeros"),
        (lambda: SWA(SGD(), average_period=20), "33% .* after update 1. Raise `start_averaging`"),
    ],
)
def test_a_run_that_ends_on_a_young_average_warns(make, message):
    with pytest.warns(TalwegWarning, match=message):
        ended_after(60, make())


@pytest.mark.filterwarnings("error::talweg.TalwegWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: MovingAverage(SGD(), 0.926),
        lambda: MovingAverage(SGD(), dynamic_decay=True),
        lambda: MovingAverage(SGD(), start_step=45),
        lambda: MovingAverage(SGD(), start_step=100),
        lambda: ExponentialMovingAverage(SGD()),
        lambda: SWA(SGD(), 45),
        lambda: talweg.optimizers.LatestAverage(SGD(), 2, 30),
    ],
)
def test_an_average_of_trained_weights_gives_no_warning(make):
    ended_after(60, optimizer := make())
    assert optimizer.swapped


FEATURES = np.random.default_rng(0).normal(3, 2, (10, 2)).astype("float32")
BATCHES = [FEATURES[:4], FEATURES[4:8], FEATURES[8:]]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return BATCHES[index], BATCHES[index]


def native_dataset():
    if BACKEND == "torch":
        import torch

        tensors = torch.utils.data.TensorDataset(*[torch.from_numpy(FEATURES)] * 2)
        return torch.utils.data.DataLoader(tensors, batch_size=4)
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((FEATURES, FEATURES)).batch(4)


SOURCES = {
    "array": lambda: (FEATURES, 4),
    "pair": lambda: ((FEATURES, FEATURES), 4),
    "PyDataset": lambda: (Batches(), None),
    "generator": lambda: (((batch, batch) for batch in BATCHES), None),
    "dataset": lambda: (native_dataset(), None),
}


def two_norms():
    frozen = keras.layers.BatchNormalization(epsilon=1e-12, trainable=False)
    nested = keras.layers.Pipeline([keras.layers.BatchNormalization(momentum=0.9)])
    model = keras.Sequential([keras.Input((2,)), frozen, nested, keras.layers.Dropout(0.5)])
    return model, nested.layers[0]


@pytest.mark.full("tensorflow")
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("source", SOURCES)
def test_refreshed_statistics_are_the_mean_over_all_batches(source, capsys):
    model, layer = two_norms()
    statistics = [layer.moving_mean, layer.moving_variance]
    others = [v for v in model.variables if not any(v is s for s in statistics)]
    before = snapshot(others)
    talweg.refresh_batch_norm(model, *SOURCES[source]())
    variance = np.average([batch.var(0) for batch in BATCHES], 0, [4, 4, 2])
    assert_close(statistics, [FEATURES.mean(0), variance])
    assert_identical(others, before)
    assert layer.momentum == 0.9
    assert "3/3" in capsys.readouterr().out


def test_a_failed_refresh_changes_nothing():
    def batches():
        yield from [(FEATURES,)] * 5
        raise OSError("unreadable")

    model, layer = two_norms()
    before = snapshot(model.variables)
    with pytest.raises(Exception, match=r"unreadable|Graph execution error"):
        refresh_batch_norm(model, batches(), verbose=0)
    assert_identical(model.variables, before)
    assert layer.momentum == 0.9


def test_a_tuple_may_be_a_model_s_several_inputs():
    inputs, layer = [keras.Input((2,)), keras.Input((2,))], keras.layers.BatchNormalization()
    model = keras.Model(inputs, layer(keras.layers.Add()(inputs)))
    for given in [(FEATURES, FEATURES), ([FEATURES, FEATURES], FEATURES)]:
        layer.moving_mean.assign(np.zeros(2))
        refresh_batch_norm(model, given, verbose=0)
        assert_close([layer.moving_mean], [2 * FEATURES.mean(0)])
