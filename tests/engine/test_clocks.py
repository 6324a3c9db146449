"""The epoch clock, and setting the rate under a schedule."""

import keras
import numpy as np
import pytest

from support.arrays import assert_close, assert_identical, tensor, variable
from support.catalogue import in_full, wrap
from support.models import fit, small_model
from support.streams import run
from talweg import TalwegWarning
from talweg.callbacks import AdvanceEpoch
from talweg.optimizers import (
    SGD,
    Adam,
    AdamW,
    EpochAdam,
    EpochAdamW,
    EpochClock,
    EpochLossScaleOptimizer,
    Lookahead,
)


def halving():
    return keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)


def step_sizes(optimizer, batches, callbacks, **arguments):
    """Train one weight whose gradient is always -1, on data of unknown length."""

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            weights.append(float(self.model.weights[0].numpy()[0, 0]))

    class Unsized(keras.utils.PyDataset):
        num_batches = batches

        def __getitem__(self, index):
            return np.ones((2, 1), "float32"), np.ones((2, 1), "float32")

    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, weights = keras.Sequential([keras.Input((1,)), dense]), [0.0]
    model.compile(optimizer, lambda target, prediction: -prediction)
    source = Unsized()
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        source = tf.data.Dataset.from_tensors(source[0]).repeat(batches).filter(lambda *_: True)
    model.fit(source, callbacks=[*callbacks, Record()], shuffle=False, verbose=0, **arguments)
    return np.diff(weights)


CLOCKS = {
    "around ours": lambda **a: EpochClock(SGD(halving()), **a),
    "around Keras": lambda **a: EpochClock(keras.optimizers.SGD(halving()), **a),
    "nested": lambda **a: wrap(
        "KerasLossScale-SWA", EpochClock(wrap("SWA", keras.optimizers.SGD(halving())), **a)
    ),
    "built in": lambda **a: EpochAdam(halving(), epsilon=0, **a),  # its steps are the rate
}
pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out")


@pytest.mark.in_turn
@pytest.mark.parametrize("batches", [2, in_full(3)])
@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.full("tensorflow")
def test_the_rate_is_constant_within_an_epoch(name, batches):
    expected = [np.repeat([1, 0.5, 0.25], batches)]
    assert_close([step_sizes(CLOCKS[name](), batches, [AdvanceEpoch()], epochs=3)], expected)
    callbacks = [AdvanceEpoch()] * (batches == 2)  # needless here, and harmless
    by_steps = CLOCKS[name](steps_per_epoch=batches)
    assert_close([step_sizes(by_steps, batches, callbacks, epochs=3)], expected)


def test_the_clock_follows_initial_epoch():
    sizes = step_sizes(CLOCKS["around ours"](), 1, [AdvanceEpoch()], initial_epoch=2, epochs=4)
    assert_close([sizes], [[0.25, 0.125]])


def test_bias_correction_counts_steps():
    assert_close(run(EpochClock(Adam(halving()))), run(Adam(1.0)))
    assert_close(run(EpochAdamW(halving(), 0.1, 0.5)), run(AdamW(1.0, 0.1, 0.5)))


@pytest.mark.parametrize("name", ["around Keras", "built in"])
def test_epochs_can_be_set_and_are_saved(name, tmp_path):
    optimizer = EpochLossScaleOptimizer(CLOCKS[name]())
    optimizer.epochs = 2
    optimizer.finish_epoch()
    model = small_model(optimizer)
    fit(model, callbacks=[AdvanceEpoch()])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert_close([loaded.epochs, loaded.learning_rate], [4, 0.0625])
    with pytest.raises(ValueError, match="epochs=-1"):
        loaded.epochs = -1


def test_ordinary_classes():
    optimizer = EpochAdamW(0.5, 0.25, 0.125, lazy=True)
    assert isinstance(optimizer, EpochAdamW)
    assert isinstance(optimizer, Adam)
    assert (optimizer.weight_decay, optimizer.beta_1, optimizer.lazy) == (0.25, 0.125, True)


def test_a_missing_or_second_clock_is_said():
    with pytest.warns(TalwegWarning, match="did not move.*AdvanceEpoch"):
        fit(small_model(wrap("SWA", EpochAdam())))
    with pytest.raises(ValueError, match="needs an optimizer with an epoch clock"):
        fit(small_model("adam"), callbacks=[AdvanceEpoch()])
    with pytest.raises(TypeError, match="needs an epoch clock"):
        EpochLossScaleOptimizer(Adam())
    with pytest.raises(ValueError, match="already has an epoch clock"):
        EpochClock(EpochAdam())


SCHEDULED = {
    "ours": lambda: SGD(halving()),
    "wrapped Keras": lambda: wrap("SWA-SkipNonFinite", keras.optimizers.SGD(halving())),
    **{name: lambda name=name: CLOCKS[name](steps_per_epoch=1) for name in CLOCKS},
}


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("name", SCHEDULED)
def test_reduce_on_plateau_gives_schedule_times_factor(name):
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.1, patience=1, min_delta=100)
    sizes = step_sizes(SCHEDULED[name](), 1, [plateau], epochs=4)
    assert_close([sizes], [[1, 0.5, 0.025, 0.00125]])


@pytest.mark.parametrize("name", ["ours", "wrapped Keras"])
def test_the_factor_is_saved_and_a_new_schedule_resets_it(name, tmp_path):
    model = small_model(SCHEDULED[name]())
    model.optimizer.build(model.trainable_variables)
    model.optimizer.learning_rate = 0.25
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert_identical([loaded.learning_rate], [0.25])
    loaded.learning_rate = halving()
    assert_identical([loaded.learning_rate], [1])


def test_a_schedule_at_zero_cannot_be_scaled():
    optimizer = Lookahead(SGD(keras.optimizers.schedules.CosineDecay(1.0, 1)))
    optimizer.apply([tensor(1)], [variable(0.0)])
    with pytest.raises(ValueError, match="while the schedule gives 0"):
        optimizer.learning_rate = 0.5
