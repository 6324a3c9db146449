"""`catch_up` together with wrappers, set weights, saving and resuming."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import cases, in_full, wrap
from support.models import ROWS, data, fit, small_model
from talweg import Rows
from talweg.checkpoints import ModelSaver
from talweg.optimizers import SGD, LazyAdam, MovingAverage, Partition, SkipNonFinite

pytestmark = pytest.mark.full("jax", "tensorflow")


def row(number, value=1.0):
    return [Rows(tensor([number], "int32"), tensor([[value]]))]


def halving(**options):
    """Each update takes half off each weight, and adds nothing for the gradient 1e-30."""
    return SGD(1.0, weight_decay=0.5, lazy=True, catch_up=True, **options)


TOUCH = 1e-30


def test_micro_batches_and_skipped_steps_are_not_missed():
    table = variable([[64.0], [64.0]])
    apply = compiled_apply(SkipNonFinite(halving(gradient_accumulation_steps=2)), [table], False)
    for gradient in [TOUCH, TOUCH, np.nan, TOUCH, np.nan, TOUCH]:
        apply(row(0, gradient))
    assert_close([table], [[[16], [64]]])
    apply(row(1, TOUCH)), apply(row(0, TOUCH))
    assert_close([table], [[[8], [8]]])


def test_a_lazy_average_is_that_of_the_weights_as_they_stood():
    table, optimizer = variable([[64.0], [64.0]]), MovingAverage(halving(), 0.5)
    apply, average = compiled_apply(optimizer, [table], xla=False), np.full((2, 1), 64.0)
    for number in [0, 0, 0, 1, 0]:
        apply(row(number, TOUCH))
        average = (average + snapshot([table])[0]) / 2
    with optimizer.averaged():
        assert_close([table], [average])
    apply(row(1, TOUCH))  # the swaps have forgiven nothing
    assert_close([table], [[[2], [1]]])


def test_only_rows_that_are_set_owe_nothing():
    table, optimizer = variable([[64.0], [64.0], [64.0]]), halving()
    for _ in range(3):
        optimizer.apply(row(0, TOUCH), [table])
    table.assign(tensor([[8.0], [10.0], [64.0]]))
    optimizer.apply([Rows([1, 2], tensor([[TOUCH], [TOUCH]]))], [table])
    assert_close([table], [[[8], [5], [4]]])


def test_a_row_that_is_set_moves_on_only_by_the_momentum_that_was_left():
    def run(**options):
        table, optimizer = variable([[0.0], [0.0]]), SGD(1.0, 0.5, **options)
        for step, number in enumerate([0, 0, 0, 1, 0, 0, 0, 0, 1, 1]):
            if step == 6:
                table.assign(tensor([[7.0], [7.0]]))
            optimizer.apply(row(number), [table])
        return snapshot([table])[0][1]

    assert_close([run(lazy=True, catch_up=True)], [run()])


def test_a_frozen_table_owes_nothing_for_that_time():
    table, bias, optimizer = variable([[64.0], [64.0]]), variable([1.0], "bias"), halving()
    optimizer.apply([*row(0, TOUCH), tensor([0.0])], [table, bias])
    table.trainable = False
    optimizer.apply([tensor([0.0])], [bias])
    table.trainable = True
    optimizer.apply([*row(1, TOUCH), tensor([0.0])], [table, bias])
    assert_close([table], [[[32], [16]]])


def adam(catch_up=True, **options):
    return LazyAdam(0.05, weight_decay=0.5, catch_up=catch_up, **options)


OPTIMIZERS = {
    "plain": adam,
    "nested": lambda **options: wrap("LossScaleOptimizer-MovingAverage", adam(**options)),
    "parts": lambda **options: Partition({"table": adam(**options)}, SGD(0.05, 0.5)),
}


def by_archive(model, make, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def by_weights_file(model, make, folder, is_built=True):
    model.save_weights(folder / "model.weights.h5")
    other = small_model(make())
    if is_built:
        fit(other, seed=5)
    other.load_weights(folder / "model.weights.h5")
    return other


def before_the_build(model, make, folder):
    return by_weights_file(model, make, folder, is_built=False)


def by_checkpoint(model, make, folder):
    ModelSaver(folder).save_latest(model, 1)
    ModelSaver(folder).resume(other := small_model(make()))
    return other


def by_variables_with_the_state_first(model, make, folder):
    fit(other := small_model(make()), seed=5)
    other.optimizer.set_weights([v.numpy() for v in model.optimizer.variables])
    other.set_weights(model.get_weights())
    return other


LOADS = [before_the_build, by_checkpoint, by_weights_file]


@pytest.mark.parametrize("make", cases(OPTIMIZERS, quick=["plain"]))
@pytest.mark.parametrize(
    "load", [by_archive, *map(in_full, [*LOADS, by_variables_with_the_state_first])]
)
@pytest.mark.in_turn
def test_a_loaded_run_keeps_its_debts(make, load, tmp_path):
    fit(model := small_model(make()))
    other = load(model, make, tmp_path)
    assert_identical(fit(other, seed=2), fit(model, seed=2))


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.full
@pytest.mark.in_turn
def test_it_is_turned_on_for_a_run_that_was_saved_without_it(make, load, tmp_path):
    """Nothing is owed for the earlier steps, so the first step is that of the run itself."""
    fit(model := small_model(make(catch_up=False)))
    other = load(model, make, tmp_path)
    assert_close(fit(other, size=4, seed=2), fit(model, size=4, seed=2))
    assert np.abs(fit(other, seed=3)[0] - fit(model, seed=3)[0]).max() > 0.01


@pytest.mark.full
def test_weights_that_are_loaded_alone_owe_nothing(tmp_path):
    small_model(None).save_weights(tmp_path / "fresh.weights.h5")
    model = small_model(SGD(0.05, weight_decay=1.0, lazy=True, catch_up=True))
    fit(model, batch_size=1)
    model.load_weights(tmp_path / "fresh.weights.h5")
    fresh = small_model(SGD(0.05, weight_decay=1.0, lazy=True, catch_up=True))
    assert_close(fit(model), fit(fresh))


@pytest.mark.full
def test_a_killed_run_with_deltas_equals_an_unbroken_one(tmp_path):
    def run(folder, stop_after=None):
        def crash(batch, logs):
            if batch == stop_after:
                raise InterruptedError

        model = small_model(MovingAverage(adam(gradient_accumulation_steps=2)), rows=5000)
        keeper = talweg.callbacks.KeepCheckpoints(
            folder, "loss", keep_best=0, save_freq=1, incremental=True
        )
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=crash)]
        keeper.fit(model, *data(), batch_size=2, epochs=1, verbose=0, callbacks=callbacks)
        return model.get_weights()

    with pytest.raises(InterruptedError):
        run(tmp_path / "killed", stop_after=7)
    assert_identical(run(tmp_path / "killed"), run(tmp_path / "unbroken"))


@pytest.mark.full
def test_after_a_warm_start_only_the_old_rows_have_debts(tmp_path):
    def new(rows):
        return small_model(SGD(0.25, weight_decay=2.0, lazy=True, catch_up=True), rows=rows)

    fit(old := new(ROWS))
    saver = ModelSaver(tmp_path)
    saver.warm_start(grown := new(ROWS + 1), saver.save_latest(old, 1))
    table = grown.weights[0]
    before = snapshot([table])[0][-2:]
    rows = Rows([ROWS - 1, ROWS], tensor(np.full((2, 4), TOUCH)))
    grown.optimizer.apply([rows], [table])
    assert_close([snapshot([table])[0][-2:] / before], [[[0.5**7] * 4, [0.5] * 4]], atol=0)
