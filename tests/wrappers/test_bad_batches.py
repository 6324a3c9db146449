"""Long runs of batches that are not finite, and long runs without any."""

import keras
import numpy as np
import pytest

from support.arrays import BACKEND, assert_close, assert_identical, compiled_apply, tensor, variable
from support.catalogue import in_full
from support.models import data, fit, small_model
from talweg import TalwegWarning
from talweg.optimizers import SGD, Adam, LossScaleOptimizer, SkipNonFinite

STOPPED = "more than max_consecutive=2"


def scale_of(optimizer):
    return float(optimizer.dynamic_scale.numpy())


def test_the_scale_outlasts_many_bad_batches_and_comes_back_at_once():
    weight, optimizer = variable([0.0]), LossScaleOptimizer(SGD(1.0))
    apply = compiled_apply(optimizer, [weight])
    for _ in range(200):
        apply([tensor([np.nan])])
    assert scale_of(optimizer) == 2.0**-14
    for _ in range(40):
        apply([tensor([scale_of(optimizer)])])
    assert_identical([weight, optimizer.dynamic_scale], [[-40.0], 2.0**15])


def test_the_scale_stays_finite_where_gradients_vanish():
    weight, optimizer = variable([0.0]), LossScaleOptimizer(SGD(1.0), dynamic_growth_steps=1)
    apply = compiled_apply(optimizer, [weight])
    for _ in range(130):
        apply([tensor([0.0])])
    apply([tensor([scale_of(optimizer)])])
    assert_identical([weight, optimizer.dynamic_scale], [[-1.0], 2.0**64])


def test_a_gradient_that_overflows_when_it_is_unscaled_is_skipped():
    weight, optimizer = variable([0.0]), LossScaleOptimizer(SGD(1.0), initial_scale=2.0**-10)
    optimizer.apply([tensor([1e37])], [weight])
    assert_identical([weight, optimizer.iterations], [[0.0], 0])


@pytest.mark.parametrize("stored", [0.0, np.inf])
def test_a_scale_that_an_earlier_release_lost_starts_anew(stored):
    optimizer = LossScaleOptimizer(SGD())
    optimizer.build([variable([0.0])])
    optimizer.dynamic_scale.assign(stored)
    optimizer.save_own_variables(store := {})
    optimizer.load_own_variables(store)
    assert scale_of(optimizer) == 2.0**15


@pytest.mark.parametrize("kind", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_finite_gradient_whose_square_overflows_is_clipped(kind, is_compiled):
    weight, optimizer = variable([0.0, 0.0]), SGD(1.0, **{kind: 5.0})
    apply = compiled_apply(optimizer, [weight])
    (apply if is_compiled else optimizer.apply)([tensor([3e30, 4e30])])
    assert_close([weight], [[-3.0, -4.0]])


def fit_on_nan(model, epochs=3, **arguments):
    x, y = data(size=80)
    model.fit(x, y * np.nan, batch_size=4, epochs=epochs, verbose=0, **arguments)


def test_bad_labels_stop_a_run_under_the_loss_scaler():
    guard = SkipNonFinite(Adam(), max_consecutive=2)
    model = small_model(LossScaleOptimizer(guard))
    before = model.get_weights()
    with pytest.raises(Exception, match=STOPPED):
        fit_on_nan(model)
    assert_identical(model.weights, before)
    assert int(guard.skipped.numpy()) <= 5  # all of the first epoch but the search for a scale


def test_the_search_for_a_scale_does_not_count():
    weight, guard = variable([0.0]), SkipNonFinite(SGD(1.0), max_consecutive=2)
    apply = compiled_apply(optimizer := LossScaleOptimizer(guard), [weight])
    while scale_of(optimizer) > 1:
        apply([tensor([np.inf])])
    apply([tensor([1.0])])
    assert_identical([weight, guard.skipped], [[-1.0], 0])


@pytest.mark.full("tensorflow", "jax")
def test_keras_s_own_scaler_cannot_hide_bad_labels():
    model = small_model(keras.optimizers.LossScaleOptimizer(SkipNonFinite(Adam(), 2)))
    with (
        pytest.warns(TalwegWarning, match="talweg.optimizers.LossScaleOptimizer"),
        pytest.raises(FloatingPointError, match="let no step through"),
    ):
        fit_on_nan(model, epochs=1)


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("is_xla", [True, in_full(False)])
def test_a_stopped_run_goes_on_with_clean_data(is_xla, tmp_path):
    def new():
        jit_compile = (is_xla and BACKEND == "tensorflow") or "auto"
        return small_model(SkipNonFinite(Adam(0.1), max_consecutive=2), jit_compile=jit_compile)

    model, resumed = new(), new()
    with pytest.raises(Exception, match=STOPPED):
        fit_on_nan(model, epochs=1)
    model.optimizer.save_own_variables(store := {})
    store[str(len(model.optimizer.variables) - 1)] = np.asarray(20)  # as saved within that epoch
    resumed.optimizer.load_own_variables(store)
    expected = fit(small_model(Adam(0.1)))
    assert_close(fit(model), expected)
    assert_close(fit(resumed), expected)


@pytest.mark.backend("jax")
def test_a_loop_of_one_s_own_stops_when_it_hands_the_state_back():
    import jax

    weight, optimizer = variable([0.0]), SkipNonFinite(SGD(1.0), max_consecutive=2)
    optimizer.build([weight])
    state, step = [v.value for v in optimizer.variables], jax.jit(optimizer.stateless_apply)
    for _ in range(3):
        _, state = step(state, [tensor([np.nan])], [weight.value])
    jax.effects_barrier()
    *others, last = optimizer.variables
    for target, value in zip(others, state, strict=False):
        target.assign(value)
    with pytest.raises(FloatingPointError, match=STOPPED):
        last.assign(state[-1])
