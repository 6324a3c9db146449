"""`find_learning_rate`."""

from functools import partial

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_identical, snapshot
from support.gan import NOISE, REAL, Gan
from support.models import batch_norm_model, data, fit, small_model
from talweg import find_learning_rate, optimizers
from talweg.range_test import RangeTest


def test_on_a_parabola_the_losses_and_the_stop_are_those_of_the_formula(capsys):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile(
        keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1.0, 5)),
        "mse",
        steps_per_execution=2,
    )
    result = find_learning_rate(model, (np.ones((8, 1)), np.zeros(8)), 1e-3, 100, 30, batch_size=2)
    weights = np.cumprod([1, *(1 - 2 * np.array(result.learning_rates[:-1]))])
    np.testing.assert_allclose(result.losses, weights**2, rtol=1e-3)
    assert 1 < result.learning_rates[-1] < 100  # beyond 1 it diverges
    assert 0.05 < result.suggestion < 1
    assert "Suggested learning rate" in capsys.readouterr().out
    assert result.plot().get_xscale() == "log"
    assert (model.optimizer.built, model.steps_per_execution) == (False, 2)


def state(model):
    return snapshot(model.variables + model.optimizer.variables + model.metrics_variables)


@pytest.mark.full("tensorflow")
def test_everything_is_as_it_was_also_after_an_error():
    def new_model():
        inner = optimizers.Transformed(
            optimizers.EpochAdam(0.05, steps_per_epoch=2), [lambda pairs: pairs]
        )
        model = batch_norm_model(optimizers.MovingAverage(inner), dropout=0.25, metrics=["mae"])
        fit(model)
        return model

    def failing():
        yield from [data(4)] * 5
        raise OSError("the disk is gone")

    model, untouched = new_model(), new_model()
    history = model.history
    # All the data in each batch: a shuffled small one may have a loss that looks like divergence.
    assert len(find_learning_rate(model, data(), 1e-3, 0.1, 8, 24, verbose=0).losses) == 8
    with pytest.raises(Exception, match="the disk is gone"):
        find_learning_rate(model, failing(), verbose=0)
    assert model.history is history
    assert_identical(state(model), state(untouched))
    assert_identical(fit(model, seed=2), fit(untouched, seed=2))


def test_what_it_cannot_do():
    model = small_model("sgd")
    with pytest.raises(ValueError, match="end=1e-09"):
        find_learning_rate(model, data(), end=1e-9)
    with pytest.raises(ValueError, match="must be built, and compiled"):
        find_learning_rate(keras.Sequential([keras.layers.Dense(1)]), data())
    with pytest.warns(talweg.TalwegWarning, match="never fell"):
        assert find_learning_rate(model, data(), 50, 100, verbose=0).suggestion is None


def new_gan():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 50)
    parts = optimizers.Partition({"bias": optimizers.SGD(0.02)}, keras.optimizers.Adam(0.01))
    return Gan(optimizers.MovingAverage(optimizers.SGD(schedule, 0.5)), parts)


@pytest.mark.in_turn
@pytest.mark.full("tensorflow", "jax")
@pytest.mark.parametrize("is_trained", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_gan_names_its_loss_and_optimizer_and_is_left_as_it_was(is_trained):
    gan, untouched = new_gan(), new_gan()
    for each in (gan, untouched) * is_trained:
        each.run()
    held = gan.g_optimizer, gan.others["critic"]
    search = partial(find_learning_rate, gan, (NOISE, REAL), 1e-3, 100, 20, 8, verbose=0)
    with pytest.raises(ValueError, match=r"\['d_loss', 'g_loss'\]\. Received: monitor='loss'"):
        search()
    with pytest.raises(ValueError, match=r"no update with 'unused'.*'g_optimizer'"):
        search(monitor="g_loss")
    with pytest.raises(ValueError, match="one that the model holds"):
        search(optimizer=optimizers.SGD())
    result = search(monitor="g_loss", optimizer=gan.g_optimizer)
    assert min(result.smoothed) < result.losses[0] < result.losses[-1] / 3
    assert result.plot().get_ylabel() == "g_loss"
    assert (gan.g_optimizer, gan.others["critic"]) == held
    assert_identical(gan.all_state(), untouched.all_state())
    assert gan.run().history == untouched.run().history
    assert_identical(gan.all_state(), untouched.all_state())


@pytest.mark.full
def test_the_rate_of_a_second_optimizer_is_the_one_that_grows():
    gan, by_hand = (Gan(optimizers.SGD(0.1), optimizers.SGD(0.01)) for _ in range(2))
    data = NOISE[:4], REAL[:4]
    result = find_learning_rate(gan, data, 1e-2, 0.3, 8, 4, 0, "g_loss", gan.g_optimizer)
    for rate, loss in zip(result.learning_rates, result.losses, strict=True):
        by_hand.g_optimizer.learning_rate = rate
        logs = by_hand.train_on_batch(*map(keras.ops.convert_to_tensor, data), return_dict=True)
        assert logs["g_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.once
@pytest.mark.parametrize("last", [1e6, np.inf, np.nan])
def test_the_plot_gives_the_dip_at_least_half_its_height(last):
    losses = [2.3, 2.3, 2.2, 2.0, 2.1, 50.0, last]
    result = RangeTest(np.geomspace(1e-5, 10, 7).tolist(), losses, losses, 1e-3)
    bottom, top = result.plot().get_ylim()
    assert bottom < 2.0 < 2.3 < top < bottom + 0.6
    bottom, top = RangeTest([0.1, 1.0], [2.0, last], [2.0, last], None).plot().get_ylim()
    assert bottom < 2.0 < top < 10
