"""The averages, their lazy form, and swapping."""

import signal

import keras
import numpy as np
import pytest

from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import in_full, wrap
from support.models import batch_norm_model, fit, small_model
from support.streams import gradients, initial_variables
from talweg import Rows
from talweg.optimizers import (
    SGD,
    SWA,
    AveragedOptimizerWrapper,
    ExponentialMovingAverage,
    LatestAverage,
    LazyAdam,
    Lookahead,
    MovingAverage,
)
from talweg.wrappers.averaging.weight_average import Average

NAMES = ["MovingAverage", "ExponentialMovingAverage", "SWA", "LatestAverage"]
CLOSED_FORMS = {
    "static": (MovingAverage, {"average_decay": 0.9999}),
    "copy": (MovingAverage, {"average_decay": 0, "start_step": 2}),
    "dynamic": (MovingAverage, {"average_decay": 0.6, "dynamic_decay": True, "start_step": 4}),
    "ramp only": (MovingAverage, {"average_decay": 1, "dynamic_decay": True}),
    "garden": (ExponentialMovingAverage, {"average_decay": 0.9999}),
    "late garden": (ExponentialMovingAverage, {"start_step": 3, "dynamic_decay": False}),
    "swa": (SWA, {"start_averaging": 5, "average_period": 3}),
}


def decays(optimizer, steps):
    """The share of the old average that each step keeps, from the published definitions."""
    t = np.arange(1, steps + 1)
    if isinstance(optimizer, SWA):
        n, phase = np.divmod(t - 1 - optimizer.start_averaging, optimizer.average_period)
        return np.where(n < 0, 0, np.where(phase == 0, n / np.maximum(n + 1, 1), 1))
    n = t - optimizer.start_step - isinstance(optimizer, MovingAverage)
    cap = (1 + abs(n)) / (10 + abs(n)) if optimizer.dynamic_decay else 1
    return np.where(n < 0, 0, np.minimum(optimizer.average_decay, cap))


def dense_average(optimizer, initial, history):
    average = initial * (not isinstance(optimizer, ExponentialMovingAverage))
    for decay, weight in zip(decays(optimizer, len(history)), history, strict=True):
        average = decay * average + (1 - decay) * weight
    return average


def check_against_dense(optimizer, averaging, variables, form="rows"):
    initial, history = snapshot(variables), []
    for step in gradients(form=form, steps=22):
        updates = int(optimizer.iterations)
        optimizer.apply(step, variables)
        if int(optimizer.iterations) > updates:
            history.append(snapshot(variables))
        if updates in (0, 3, 10, 21):
            expected = [
                dense_average(averaging, start, [weights[i] for weights in history])
                for i, start in enumerate(initial)
            ]
            assert_close(averaging.averages(), expected)


@pytest.mark.parametrize("form", ["rows", in_full("dense")])
@pytest.mark.parametrize(("cls", "arguments"), CLOSED_FORMS.values(), ids=CLOSED_FORMS)
def test_a_lazy_average_equals_the_dense_one(cls, arguments, form):
    optimizer = cls(LazyAdam(0.1), **arguments)
    check_against_dense(optimizer, optimizer, initial_variables(), form)
    assert optimizer.lazily_averaged()


@pytest.mark.parametrize("cause", ["lookahead", "constraint", "ema", "accumulation"])
def test_averages_stay_right_when_rows_move_without_a_gradient(cause):
    variables = initial_variables()
    if cause == "constraint":
        variables[0].constraint = lambda table: table * 0.9
    options = {
        "ema": {"use_ema": True, "ema_overwrite_frequency": 3},
        "accumulation": {"gradient_accumulation_steps": 2},
    }
    inner = LazyAdam(0.1, **options.get(cause, {}))
    optimizer = MovingAverage(Lookahead(inner, 3) if cause == "lookahead" else inner, 0.75)
    check_against_dense(optimizer, optimizer, variables)


def test_lookahead_around_a_lazy_average():
    def averages(cls):
        averaging, variables = cls(LazyAdam(0.1), 0.75), initial_variables()
        optimizer = Lookahead(averaging, 3)
        for step in gradients(steps=8):
            optimizer.apply(step, variables)
        return averaging.averages()

    class Dense(MovingAverage):
        def average_op(self, weight, average, step):
            return 0.75 * average + 0.25 * weight

    assert_close(averages(MovingAverage), averages(Dense))


@pytest.mark.parametrize("name", [in_full("static"), "garden", in_full("swa")])
def test_after_100_000_steps(name):
    """Steps that touch no row only move the clock, so the test moves it directly."""
    cls, arguments = CLOSED_FORMS[name]
    optimizer, table = cls(SGD(1, lazy=True), **arguments), variable([[1.0], [2.0], [3.0]])
    apply, generator = compiled_apply(optimizer, [table]), np.random.default_rng(0)
    history = np.tile([1.0, 2.0, 3.0], (100_000, 1))
    for step in np.sort(generator.choice(100_000, 300, replace=False)):
        row, change = int(step < 30_000), generator.integers(-8, 9) / 64
        optimizer.iterations.assign(step)
        apply([Rows(tensor([row], "int32"), tensor([[change]]))])
        history[step:, row] -= change
    optimizer.iterations.assign(100_000)
    expected = dense_average(optimizer, np.array([1.0, 2.0, 3.0]), history)
    assert_close(optimizer.averages(), [expected[:, None]], atol=1e-5, rtol=0)


def test_latest_average_is_the_mean_of_the_window():
    optimizer, variables, snapshots = LatestAverage(SGD(0.1), 3, 2), initial_variables(), []
    for number, step in enumerate(gradients("dense", steps=11), start=1):
        optimizer.apply(step, variables)
        if number % 2 == 0:
            snapshots.append(variables[0].numpy().copy())
        expected = np.mean(snapshots[-3:], 0) if snapshots else variables[0]
        assert_close(optimizer.averages()[:1], [expected])


def test_swa_around_a_trained_optimizer_counts_its_own_snapshots():
    inner, weight = SGD(1), variable(0.0, "x")
    for optimizer in [inner] * 4 + [averaging := SWA(inner, 0, 1)] * 3:
        optimizer.apply([tensor(-1)], [weight])
    assert_close(averaging.averages(), [6])


def test_a_subclass_needs_only_average_op():
    class Mean(AveragedOptimizerWrapper):
        def average_op(self, weight, average, step):
            return average + (weight - average) / step

    with pytest.raises(TypeError, match="abstract"):
        AveragedOptimizerWrapper("sgd")
    optimizer, weight = Mean(SGD(1, gradient_accumulation_steps=2)), variable(0.0, "x")
    apply = compiled_apply(optimizer, [weight])
    for _ in range(7):
        apply([tensor(-1)])
    assert_close(optimizer.averages(), [2])


@pytest.mark.parametrize("name", ["MovingAverage", "SWA", "LatestAverage"])
def test_the_average_of_constant_weights_is_those_weights(name):
    optimizer, variables = wrap(name, LazyAdam(0)), initial_variables()
    for step in gradients(steps=5):
        optimizer.apply(step, variables)
        assert_identical(optimizer.averages(), variables)


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_swaps_are_exact_and_survive_an_exception(name, dtype):
    optimizer, variables = wrap(name, LazyAdam(0.1)), initial_variables(dtype)
    with pytest.raises(ValueError, match="no averages yet"):
        optimizer.swap_weights()
    for step in gradients(dtype=dtype, steps=5):
        optimizer.apply(step, variables)
    live, averages = snapshot(variables), optimizer.averages()

    def fail_while_averaged():
        with optimizer.averaged(), optimizer.averaged():
            assert_identical(variables, [keras.ops.cast(a, dtype) for a in averages])
            assert_identical(optimizer.averages(), averages)
            raise KeyError

    with pytest.raises(KeyError):
        fail_while_averaged()
    assert_identical(variables + optimizer.averages(), live + averages)
    assert not np.array_equal(live[0], snapshot(averages)[0])


def test_ctrl_c_cannot_tear_a_swap(monkeypatch):
    optimizer, variables = MovingAverage(SGD(0.1)), initial_variables()
    optimizer.apply(next(gradients("dense")), variables)
    averages = optimizer.averages()
    monkeypatch.setattr(Average, "fill_stash", lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.swap_weights()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert optimizer.swapped
    assert_identical(variables, averages)


def test_a_step_taken_while_swapped_goes_on_from_the_live_weights():
    optimizer, weight = MovingAverage(SGD(1), 0.5), variable(0.0, "x")
    apply = compiled_apply(optimizer, [weight])
    apply([tensor(-4)])
    optimizer.swap_weights()
    apply([tensor(-4)])
    assert_identical([weight, *optimizer.averages()], [8, 5])


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("swapped", [False, True])
def test_assigning_averages_leaves_other_variables_alone(swapped):
    model = batch_norm_model(MovingAverage(LazyAdam(0.1), 0.5))
    fit(model)
    others, averages = snapshot(model.non_trainable_weights), model.optimizer.averages()
    if swapped:
        model.optimizer.swap_weights()
    model.optimizer.assign_average_vars(model.variables)
    model.optimizer.swap_weights()
    assert_identical(model.trainable_weights + model.non_trainable_weights, averages + others)
    assert np.isfinite(fit(model)[0]).all()  # on JAX, no buffer may be donated twice


def test_setting_the_weights_after_fit_leaves_lazy_averages_alone():
    model = small_model(MovingAverage(LazyAdam(0.1), 0.5))
    fit(model)
    averages = model.optimizer.averages()
    model.set_weights([np.zeros(w.shape) for w in model.weights])
    assert_identical(model.optimizer.averages(), averages)


@pytest.mark.backend("jax", "tensorflow")
def test_eager_and_compiled_steps_can_follow_each_other():
    model = small_model(wrap("SWA-Lookahead", LazyAdam(0.1)), run_eagerly=True)
    fit(model)
    model.compile(model.optimizer, "mse", jit_compile=BACKEND == "jax")
    assert_close(fit(model), fit(small_model(wrap("SWA-Lookahead", LazyAdam(0.1))), epochs=2))
