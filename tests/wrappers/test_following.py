"""Training goes on from the weights that the user sees."""

import gc
import pickle

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, snapshot, tensor, variable
from support.catalogue import NESTED, cases, in_full, wrap
from support.models import batch_norm_model, data, fit, small_model
from talweg._core.keras_hooks.watching import watchers_of
from talweg.callbacks import UseAverages
from talweg.checkpoints import ModelSaver
from talweg.optimizers import SGD, Adam, LazyAdam, Lookahead, MovingAverage, Partition

KEEPERS = [
    *("Lookahead", "MovingAverage", "SWA", "LatestAverage", "ExponentialMovingAverage"),
    *("MovingAverage-Lookahead", "Lookahead-SWA", NESTED),
]


def tens(model):
    return [np.full(weight.shape, 10.0, "float32") for weight in model.weights]


def stand_still(model, **arguments):
    model.optimizer.learning_rate = 0.0
    return fit(model, **arguments)


def test_state_starts_from_the_weights_of_the_first_real_update():
    model = small_model(MovingAverage(Lookahead(SGD(0.0), 2)))
    model.evaluate(*data(), verbose=0)
    model.optimizer.build(model.trainable_variables)
    model.set_weights(tens(model))
    assert_identical(fit(model), tens(model))
    assert_identical(model.optimizer.averages(), tens(model))


def by_set_weights(model, source, folder):
    model.set_weights(source.get_weights())


def by_load_weights(model, source, folder):
    source.save_weights(folder / "other.weights.h5")
    model.load_weights(folder / "other.weights.h5")


def by_restore(model, source, folder):
    saver = ModelSaver(folder)
    saver.save_best(source, score=1.0, step=1)
    saver.restore(model, saver.best()[0])


def by_average(model, source, folder):
    saver = ModelSaver(folder)
    saver.save_best(source, score=1.0, step=1)
    saver.average(model, saver.best())


def by_tensorflow(model, source, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(weights=list(source.weights)).write(str(folder / "weights"))
    tf.train.Checkpoint(weights=list(model.weights)).read(path).assert_consumed()


@pytest.mark.parametrize("names", cases(KEEPERS, quick=["MovingAverage-Lookahead"]))
@pytest.mark.parametrize(
    "load",
    [
        by_load_weights,
        *map(in_full, [by_set_weights, by_restore, by_average]),
        pytest.param(by_tensorflow, marks=pytest.mark.backend("tensorflow")),
    ],
)
@pytest.mark.in_turn
def test_weights_that_are_loaded_between_two_fits_stand(names, load, tmp_path):
    model, source = small_model(wrap(names, LazyAdam(0.1))), small_model("sgd")
    source.optimizer, source.compiled = None, False
    source.set_weights(tens(source))
    fit(model, size=20, callbacks=[UseAverages()] * (names != "Lookahead"))
    load(model, source, tmp_path)
    assert_identical(stand_still(model), tens(model))


@pytest.mark.full("tensorflow", "jax")
def test_setting_the_very_averages_that_are_swapped_in_keeps_them():
    model = small_model(MovingAverage(Lookahead(Adam(0.1), 4), 0.5))
    averaged = fit(model, callbacks=[UseAverages()])
    model.set_weights(model.get_weights())
    assert_identical(stand_still(model), averaged)


@pytest.mark.full("tensorflow", "jax")
def test_statistics_that_are_set_while_swapped_stand():
    model = batch_norm_model(talweg.optimizers.ExponentialMovingAverage(SGD(0.1), False))
    fit(model, callbacks=[UseAverages()])
    model.set_weights(tens(model))
    model.optimizer.swap_weights()
    assert_identical(model.weights, tens(model))


def test_a_lazy_average_keeps_its_history():
    table, optimizer = variable([[1.0], [2.0]]), MovingAverage(SGD(1.0, lazy=True), 0.5)
    optimizer.apply([talweg.Rows([1], [[-4.0]])], [table])
    optimizer.apply([talweg.Rows([0], [[1.0]])], [table])
    table.assign([[10.0], [10.0]])
    assert_identical(optimizer.averages(), [[[0.5], [5.0]]])
    optimizer.apply([talweg.Rows([0], [[2.0]])], [table])
    assert_identical(optimizer.averages(), [[[4.25], [7.5]]])


def test_pruning_some_entries_leaves_the_slow_weights_of_the_others():
    weight, optimizer = variable([8.0, 8.0], "kernel"), Lookahead(SGD(1.0), 2)
    optimizer.apply([tensor([2, 2])], [weight])
    weight.assign(weight * tensor([1, 0]))
    optimizer.apply([tensor([2, 2])], [weight])
    assert_identical([weight], [[6.0, -1.0]])


def test_assigning_averages_for_good_reaches_the_slow_weights():
    for is_swapped in (False, True):
        weight, optimizer = variable([8.0], "kernel"), MovingAverage(Lookahead(SGD(1.0), 2), 0.5)
        optimizer.apply([tensor([2])], [weight])
        if is_swapped:
            optimizer.swap_weights()
        optimizer.assign_average_vars([weight])
        optimizer.apply([tensor([0])], [weight])
        assert_identical([weight], [[7.0]])


def step(optimizer, weights, seed):
    rows = np.random.default_rng(seed).normal(size=(1, 2))
    optimizer.apply([talweg.Rows([seed % 3], rows)], weights)


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("state_first", [False, True])
@pytest.mark.parametrize("route", ["set_weights", "store", "pickle"])
def test_state_and_weights_may_be_loaded_in_either_order(state_first, route):
    def new():
        return wrap("Lookahead-MovingAverage", LazyAdam(0.1)), [variable(np.ones((3, 2)))]

    (optimizer, weights), (other, others) = new(), new()
    for seed in range(4):
        step(optimizer, weights, seed)
    optimizer.inner_optimizer.swap_weights()
    if not state_first:
        other.build(others)
        others[0].assign(weights[0].numpy())
    if route == "pickle":
        other = pickle.loads(pickle.dumps(optimizer))
    other.build(others)
    if route == "set_weights":
        other.set_weights([v.numpy() for v in optimizer.variables])
    elif route == "store":
        optimizer.save_own_variables(store := {})
        other.load_own_variables(store)
    if state_first:
        others[0].assign(weights[0].numpy())
    for seed in range(4, 7):
        step(optimizer, weights, seed)
        step(other, others, seed)
    assert_identical(others + other.variables, weights + optimizer.variables)


@pytest.mark.parametrize("is_built", [False, in_full(True)])
def test_weights_that_are_set_after_a_whole_load_stand(is_built, tmp_path):
    model, other = (small_model(MovingAverage(Lookahead(SGD(0.1), 4))) for _ in range(2))
    fit(model, callbacks=[UseAverages()])
    model.save_weights(tmp_path / "all.weights.h5")
    if is_built:
        other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "all.weights.h5")
    other.set_weights(tens(other))
    assert_identical(stand_still(other), tens(other))


@pytest.mark.filterwarnings("ignore:The epoch clock")
@pytest.mark.parametrize("names", cases(KEEPERS, quick=["MovingAverage-Lookahead"]))
@pytest.mark.in_turn
def test_a_frozen_table_stays_also_with_batches_pending(names):
    model = small_model(wrap(names, LazyAdam(0.1, gradient_accumulation_steps=4)))
    callbacks = [UseAverages()] * (names != "Lookahead")
    seen = fit(model, callbacks=callbacks)
    table = model.get_layer("table")
    table.trainable = False
    model.compile(model.optimizer, "mse")
    later = fit(model, callbacks=callbacks)
    assert_identical(later[:1], seen[:1])
    assert not np.allclose(later[1], seen[1])
    table.trainable = True
    model.compile(model.optimizer, "mse")
    assert_identical(stand_still(model, size=48)[:1], seen[:1])


@pytest.mark.full("tensorflow", "jax")
def test_a_frozen_part_stays():
    rest = keras.optimizers.Adam(0.1)
    model = small_model(Partition({"table": LazyAdam(0.1)}, rest, gradient_accumulation_steps=4))
    seen = fit(model)
    model.get_layer("head").trainable = False
    model.compile(model.optimizer, "mse")
    later = fit(model)
    assert_identical(later[1:], seen[1:])
    assert not np.allclose(later[0], seen[0])


def test_a_second_swap_undoes_the_first_whatever_is_frozen_meanwhile():
    weight, optimizer = variable([8.0], "kernel"), MovingAverage(SGD(1.0), 0.5)
    optimizer.apply([tensor([2])], [weight])
    with optimizer.averaged():
        weight.trainable = False
    weight.trainable = True
    assert_identical([weight, *optimizer.averages()], [[6.0], [7.0]])


@pytest.mark.parametrize("cls", [SGD, keras.optimizers.SGD])
def test_the_weights_that_use_ema_leaves_after_fit_stand(cls):
    weight = variable([8.0], "kernel")
    optimizer = Lookahead(cls(1.0, use_ema=True, ema_momentum=0.5), 3)
    for _ in range(2):
        optimizer.apply([tensor([2])], [weight])
    optimizer.finalize_variable_values([weight])
    optimizer.apply([tensor([0])], [weight])
    assert_identical([weight], [[5.0]])


def test_a_watched_variable_is_as_any_other_and_keeps_no_optimizer_alive():
    weight, optimizer = variable([1.0], "kernel"), Lookahead(SGD())
    optimizer.build([weight])
    with pytest.raises(ValueError, match="shape"):
        weight.assign([1.0, 2.0])
    assert "Variable path=kernel" in repr(weight)
    assert_identical(snapshot([pickle.loads(pickle.dumps(weight))]), [[1.0]])
    del optimizer
    gc.collect()
    assert not watchers_of(weight)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("is_built", [False, in_full(True)])
@pytest.mark.parametrize("kind", ["wrappers", "partition", "addons"])
@pytest.mark.full
def test_tensorflow_s_checkpoints_resume_exactly(kind, is_built, tmp_path):
    import tensorflow as tf

    def new():
        model, table, rest = small_model("sgd"), wrap("SWA", LazyAdam(0.1)), keras.optimizers.Adam()
        if kind == "wrappers":
            optimizer = wrap("LossScaleOptimizer-Lookahead", table)
        elif kind == "partition":
            optimizer = Lookahead(Partition({"table": table}, rest, gradient_accumulation_steps=2))
        else:
            parts = [(table, model.get_layer("table")), (rest, model.get_layer("head"))]
            optimizer = talweg.addons.optimizers.MultiOptimizer(parts)
        model.compile(optimizer, "mse")
        return model

    model, resumed = new(), new()
    fit(model, size=20)
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "c"))
    if is_built:
        resumed.optimizer.build(resumed.trainable_variables)
    tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(path).expect_partial()
    assert_close(fit(resumed, seed=2), fit(model, seed=2), atol=0, rtol=0)
    assert_identical(resumed.optimizer.variables, model.optimizer.variables)
