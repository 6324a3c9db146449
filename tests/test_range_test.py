"""`find_learning_rate`."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_identical, snapshot
from support.models import batch_norm_model, data, fit, small_model
from talweg import find_learning_rate, optimizers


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
