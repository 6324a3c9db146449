"""A warm start that begins the schedule again, while the optimizer's counts go on."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, snapshot, tensor
from support.catalogue import cases, wrap
from support.models import data, fit, small_model
from talweg.callbacks import AdvanceEpoch, KeepCheckpoints, RunLength
from talweg.checkpoints import ModelSaver
from talweg.optimizers import SGD, Adam, EpochClock, LazyAdam, Partition, RectifiedAdam
from talweg.schedules import CosineDecay, CosineDecayRestarts, PolynomialDecay, WarmupLinear
from talweg.schedules.restarted import Restarted

EAGER = {"jit_compile": False}
RATES = [0.4, 0.3, 0.2, 0.1]


def decay():
    return PolynomialDecay(0.4, 4, 0.0)


def new_model(optimizer):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="line")])
    model.compile(optimizer, "mse")
    return model


def rates_of(model, updates, calls=1):
    """As plain SGD shows them, in the steps of each weight under a gradient of 1."""
    values = [np.concatenate(snapshot(model.weights), axis=None)]
    for _ in range(updates):
        for _ in range(calls):
            model.optimizer.apply([tensor([[1.0]]), tensor([1.0])], model.weights)
        values.append(np.concatenate(snapshot(model.weights), axis=None))
    return -np.diff(values, axis=0)


def assert_rates(model, expected, calls=1):
    found = rates_of(model, len(expected), calls)
    np.testing.assert_allclose(found, np.transpose([expected] * 2), atol=1e-6)


def warm_started(old, new, folder, **options):
    saver = ModelSaver(folder)
    saver.warm_start(new, saver.save_latest(old, 1), **options)
    return new


TWO = {"gradient_accumulation_steps": 2}
OPTIMIZERS = {
    "Keras's": (lambda: keras.optimizers.SGD(decay()), 1, RATES),
    "wrapped": (lambda: wrap("SkipNonFinite-MovingAverage", SGD(decay(), **EAGER)), 1, RATES),
    "accumulating": (lambda: SGD(decay(), **TWO, **EAGER), 2, RATES),
    # Keras gives a schedule the count of calls.
    "Keras's, accumulating": (lambda: keras.optimizers.SGD(decay(), **TWO), 2, [0.3, 0.1]),
    "parts": (
        lambda: Partition({"bias": keras.optimizers.SGD(decay())}, SGD(decay(), **EAGER), **TWO),
        2,
        RATES,
    ),
    "epochs": (lambda: EpochClock(SGD(decay(), **EAGER), 2), 1, [0.4, 0.4, 0.3, 0.3]),
}


@pytest.mark.in_turn
@pytest.mark.parametrize("case", cases(OPTIMIZERS, ["Keras's"]))
def test_a_spent_schedule_warns_or_begins_again(case, tmp_path):
    make, calls, expected = case
    rates_of(old := new_model(make()), 8, calls)
    with pytest.warns(talweg.TalwegWarning, match="spent the PolynomialDecay.*`restart_schedule"):
        assert_rates(warm_started(old, new_model(make()), tmp_path), [0.0], calls)
    new = warm_started(old, new_model(make()), tmp_path, restart_schedule=True)
    assert int(new.optimizer.iterations) == 8
    assert_rates(new, expected, calls)


@pytest.mark.in_turn
@pytest.mark.parametrize("case", cases(OPTIMIZERS, ["Keras's"]))
def test_a_restart_outlasts_every_way_of_saving(case, tmp_path):
    make, calls, expected = case
    rates_of(old := new_model(make()), 8, calls)
    saver = ModelSaver(tmp_path / "run", incremental=True)
    before = saver.save_keep(old, 1)
    saver.warm_start(new := new_model(make()), before, restart_schedule=True)
    rates_of(new, 1, calls)
    after = saver.save_latest(new, 2)
    new.save(tmp_path / "model.keras")
    saver.resume(resumed := new_model(make()))
    saver.warm_start(further := new_model(make()), after)
    for model in (resumed, further, keras.saving.load_model(tmp_path / "model.keras")):
        assert_rates(model, expected[1:], calls)
    saver.restore(new, before)
    assert_rates(new, [0.0], calls)
    saver.warm_start(resumed, saver.save_latest(further, 3), restart_schedule=True)
    assert_rates(resumed, expected[:1], calls)


@pytest.mark.full
@pytest.mark.in_turn
@pytest.mark.parametrize("kind", ["talweg's", "Keras's"])
def test_a_compiled_model_trains_on_as_under_two_schedules_in_a_row(kind, tmp_path):
    def model_under(schedule):
        if kind == "Keras's":
            return small_model(keras.optimizers.Adam(schedule), keras.layers.Embedding)
        return small_model(
            wrap("MovingAverage", LazyAdam(schedule, weight_decay=0.1, catch_up=True))
        )

    model = model_under(CosineDecay(0.1, 6))
    unbroken = model_under(talweg.schedules.Join([CosineDecay(0.1, 6)] * 2, [6]))
    fit(model), fit(unbroken)
    warm_started(model, model, tmp_path, restart_schedule=True)
    assert_close(fit(model, seed=2), fit(unbroken, seed=2))
    assert_close(*(snapshot(each.optimizer.variables) for each in (model, unbroken)))


@pytest.mark.full
@pytest.mark.in_turn
@pytest.mark.parametrize("first_epoch", [0, 2])
@pytest.mark.parametrize("by_epoch", [False, True])
def test_a_schedule_without_a_length_spans_the_new_run(by_epoch, first_epoch, tmp_path, capsys):
    def train(model, first):
        rates = []
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: rates.append(float(model.optimizer.learning_rate))
        )
        callbacks = [RunLength(), *[AdvanceEpoch()] * by_epoch, note]
        fit(model, size=8, epochs=first + 2, initial_epoch=first, callbacks=callbacks)
        return rates

    def new():
        optimizer = Adam(WarmupLinear(0.4, warmup=0.0), **EAGER)
        return small_model(EpochClock(optimizer) if by_epoch else optimizer)

    train(old := new(), 0)
    restarted = warm_started(old, new(), tmp_path, restart_schedule=True)
    assert train(restarted, first_epoch) == pytest.approx([0.2, 0.0])
    talweg.groups.summary(restarted)
    assert "0.4" in capsys.readouterr().out  # the peak


@pytest.mark.full
@pytest.mark.in_turn
@pytest.mark.parametrize("has_length", [True, False])
def test_a_restart_is_no_edit_of_the_script(has_length, tmp_path):
    def train(folder, *callbacks, is_warm=True):
        model = small_model(
            Adam(WarmupLinear(0.1, warmup=0.0, total_steps=4 if has_length else None), **EAGER)
        )
        if is_warm:
            warm_started(old, model, tmp_path / "old", restart_schedule=True)
        callbacks = [*callbacks, *[RunLength()] * (not has_length)]
        keeper = KeepCheckpoints(tmp_path / folder, "loss")
        keeper.fit(
            model, *data(8), batch_size=4, epochs=2, callbacks=callbacks, shuffle=False, verbose=0
        )
        return snapshot(model.weights)

    before = fit(old := small_model(Adam(CosineDecay(0.1, 4), **EAGER)))
    with pytest.raises(ZeroDivisionError):
        train("broken", keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: 1 / (n - 1)))
    assert_identical(train("broken", is_warm=False), unbroken := train("unbroken"))
    assert (unbroken[-1] != before[-1]).all()


@pytest.mark.once
def test_a_scale_stays_and_a_scheduled_decay_begins_again_too(tmp_path):
    def new():
        return new_model(talweg.addons.optimizers.SGDW(decay(), decay(), **EAGER))

    rates_of(old := new(), 4)
    (model := new()).optimizer.learning_rate = 0.2
    model.optimizer.build(model.weights)
    warm_started(old, model, tmp_path, restart_schedule=True)
    before = np.concatenate(snapshot(model.weights), axis=None)
    assert_close([rates_of(model, 1)[0]], [0.2 + 0.4 * before])


@pytest.mark.once
@pytest.mark.full
def test_a_schedule_that_rises_again_or_has_a_floor_is_not_spent(tmp_path):
    for schedule in (CosineDecayRestarts(0.4, 100, 1.0), CosineDecay(0.4, 4, alpha=0.1)):
        old, new = (new_model(keras.optimizers.SGD(schedule)) for _ in "ab")
        old.optimizer.iterations.assign(99)
        assert_rates(warm_started(old, new, tmp_path), [float(schedule(99))])


@pytest.mark.once
def test_what_cannot_be_restarted_is_said(tmp_path):
    rates_of(old := new_model(RectifiedAdam(total_steps=2, **EAGER)), 2)
    saver = ModelSaver(tmp_path)
    candidate, bare = saver.save_latest(old, 1), new_model(None)
    with pytest.warns(talweg.TalwegWarning, match="that RectifiedAdam has of its own"):
        report = saver.warm_start(old, candidate, restart_schedule=True)
    assert report.optimizers["optimizer"].endswith("it has no schedule to restart")
    for model, value in [(old, "yes"), (bare, True)]:
        with pytest.raises(ValueError, match=f"restart_schedule={value!r}"):
            saver.warm_start(model, candidate, restart_schedule=value)


def test_a_count_beyond_float32_loses_no_step():
    schedule = Restarted(decay(), 2**30)
    assert_close([schedule(2**30 + step) for step in (-1, 0, 1)], [0.4, 0.4, 0.3])
