"""A run in phases equals calls of `model.fit` in a row, however often it is killed or repeated."""

import datetime
import re
import shutil

import keras
import numpy as np
import pytest
from keras import callbacks
from keras.optimizers.schedules import CosineDecay, CosineDecayRestarts

from support.arrays import assert_close, assert_identical, snapshot
from support.models import batch_norm_model, data, small_model
from support.runs import Stop, interrupted
from talweg import TalwegWarning
from talweg.addons.optimizers import AdamW
from talweg.callbacks import ApplyPending, KeepCheckpoints, RunLength, needed_by
from talweg.checkpoints.writer import Writer
from talweg.optimizers import SGD, Adam, EpochAdam, LazyAdam, MovingAverage
from talweg.schedules import ExponentialDecay, LinearWarmup, OneCycle, WarmupCosine

pytestmark = pytest.mark.full("jax", "tensorflow")
DAYS = {"mon": data(12, seed=1), "tue": data(20, seed=2), "wed": data(8, seed=3)}
IN_ORDER = {"batch_size": 4, "verbose": 0, "shuffle": False}


def train(model, keeper, day, **arguments):
    keeper = keeper if isinstance(keeper, KeepCheckpoints) else KeepCheckpoints(keeper, "loss")
    return keeper.fit(model, *DAYS[day], **IN_ORDER | {"phase": day} | arguments)


def steps(candidates):
    return [candidate.step for candidate in candidates]


class Kill(callbacks.Callback):
    """Ends the run without a save, before the batch with this number since the process's start."""

    def __init__(self, at):
        self.left = at

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise InterruptedError


class Scores(callbacks.Callback):
    def __init__(self, *scores):
        self.scores = scores

    def on_epoch_end(self, epoch, logs=None):
        logs["loss"] = logs["accuracy"] = self.scores[epoch]


def averaged():
    schedule = WarmupCosine(0.1, warmup=0.25)
    return MovingAverage(LazyAdam(schedule, gradient_accumulation_steps=2), 0.25)


OPTIMIZERS = {
    "averages, a whole-run schedule and accumulation": averaged,
    "an epoch clock": lambda: EpochAdam(ExponentialDecay(0.1, 1, 0.5)),
    "a whole-run schedule by epochs": lambda: EpochAdam(WarmupCosine(0.1)),
}


@pytest.mark.in_turn
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_phases_equal_fits_in_a_row(case, tmp_path):
    expected = small_model(OPTIMIZERS[case]())
    for day, epochs in (("mon", 3), ("tue", 2)):
        model = small_model(OPTIMIZERS[case]())
        ours, theirs = ([*needed_by(each.optimizer), ApplyPending()] for each in (model, expected))
        history = train(model, tmp_path, day, epochs=epochs, callbacks=ours)
        plain = expected.fit(*DAYS[day], epochs=epochs, callbacks=theirs, **IN_ORDER)
        assert history.epoch == plain.epoch
        assert_close(history.history["loss"], plain.history["loss"])
        assert_close(*(each.weights + each.optimizer.variables for each in (model, expected)))
    for day in ("mon", "tue"):  # which warns of nothing
        train(model, tmp_path, day, epochs=2, callbacks=ours)
        assert_close(model.weights, expected.weights)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "every"),
    [
        ({"save_freq": 2, "incremental": True, "background": True}, None),
        pytest.param({"best_weights_only": True}, 2, marks=pytest.mark.backend("torch")),
    ],
)
def test_a_killed_phase_ends_as_an_unbroken_one(options, every, tmp_path):
    """The script seeds nothing."""

    def draw(epoch, logs):
        model.layers[-1].bias.assign(np.random.rand(1))

    def script(folder, day, *others):
        keeper = KeepCheckpoints(tmp_path / folder, keep_best=2, **options)
        listed = [*needed_by(model.optimizer), callbacks.LambdaCallback(on_epoch_begin=draw)]
        arguments = {"validation_data": DAYS["wed"], "validate_every": every, "shuffle": True}
        history = train(model, keeper, day, epochs=2, callbacks=[*listed, *others], **arguments)
        best = [(each.step, each.score) for each in keeper.saver.best()]
        return snapshot(model.weights + model.optimizer.variables), history.history, best

    model = batch_norm_model(averaged(), dropout=0.25)
    script("unbroken", "mon")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "broken")
    expected, *logged = script("unbroken", "tue")
    for at in (2, 4):  # the first is before the phase has saved
        model = batch_norm_model(averaged(), dropout=0.25)
        with pytest.raises(InterruptedError):
            script("broken", "tue", Kill(at))
    model = batch_norm_model(averaged(), dropout=0.25)
    result, *resumed = script("broken", "tue")
    assert_identical(result, expected)
    assert resumed == logged


@pytest.mark.backend("torch")
class TestWhatNoBackEndHasAPartIn:
    def test_the_best_are_ranked_anew_but_only_from_the_first_score_on(self, tmp_path):
        def start(day, *scores, others=(), **arguments):
            keeper = KeepCheckpoints(tmp_path, "loss", keep_every=2)
            listed = [Scores(*scores), *others]
            train(model, keeper, day, epochs=len(scores), callbacks=listed, **arguments)
            return keeper.saver

        model, expected = small_model(Adam(0.1)), small_model(Adam(0.1))
        saver = start("mon", 2.0, 1.0, 3.0, restore_best=True)
        with interrupted():
            start("tue", 9.0, 8.0, others=[Stop(2)])
        assert (steps(saver.best()), steps(saver.latest())) == ([2, 1, 3], [3])
        start("tue", 9.0, 8.0, restore_best=True)
        assert (steps(saver.best()), steps(saver.kept())) == ([5, 4], [4, 2])
        with pytest.warns(TalwegWarning, match="No checkpoint has a finite 'loss' in the phase 'w"):
            start("wed", np.nan, restore_best=True)
        assert (steps(saver.best()), steps(saver.latest())) == ([5, 4], [6])
        for day, epochs in (("mon", 3), ("tue", 2), ("wed", 1)):
            expected.fit(*DAYS[day], epochs=epochs, **IN_ORDER)
        assert_close(model.weights, expected.weights)
        assert len(list(tmp_path.glob("*.keras"))) == 4

    def test_a_best_that_is_ahead_of_the_latest_is_the_old_phase_s(self, tmp_path, monkeypatch):
        def capture(writer, model, with_optimizer, *others, original=Writer.capture):
            contents = original(writer, model, with_optimizer, *others)
            if with_optimizer and contents.manifest["progress"]["epochs"] == 2:
                contents.arrays["unwritable"] = None
            return contents

        keeper = KeepCheckpoints(tmp_path, "loss", best_weights_only=True)
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "capture", capture)
            with pytest.raises(AttributeError):
                train(small_model(SGD()), keeper, "mon", epochs=2, callbacks=[Scores(2.0, 1.0)])
        assert (steps(keeper.saver.best()), steps(keeper.saver.latest())) == ([2, 1], [1])
        with pytest.warns(TalwegWarning, match="is unfinished"):
            train(small_model(SGD()), keeper, "tue", callbacks=[Scores(5.0)])
        assert [(best.step, best.score) for best in keeper.saver.best()] == [(3, 5.0)]

    def test_a_phase_has_its_own_arguments_and_edits_of_the_optimizer_are_named(self, tmp_path):
        train(small_model(SGD(0.1)), tmp_path, "mon", epochs=2)
        keeper, model = KeepCheckpoints(tmp_path, "accuracy"), small_model(SGD(0.01))
        arguments = {"epochs": 4, "initial_epoch": 1, "batch_size": 5}
        edit = "settings: `optimizer.learning_rate` was 0.1 and is now 0.01."
        with pytest.warns(TalwegWarning, match=f"{re.escape(edit)}$"):
            history = train(model, keeper, "tue", callbacks=[Scores(0, 1.0, 3.0, 2.0)], **arguments)
        assert (history.epoch, steps(keeper.saver.best())) == ([1, 2, 3], [5, 6, 4])
        expected = small_model(SGD(0.1))
        expected.fit(*DAYS["mon"], epochs=2, **IN_ORDER)
        expected.optimizer.learning_rate = 0.01
        expected.fit(*DAYS["tue"], **IN_ORDER | arguments)
        assert_close(model.weights, expected.weights)
        with pytest.raises(ValueError, match="ranks its checkpoints by mode='max'"):
            train(model, tmp_path, "tue", **arguments | {"epochs": 5})

    def test_a_finished_phase_is_not_repeated(self, tmp_path, capsys):
        for day in ("mon", "tue"):
            train(model := small_model(Adam(0.1)), tmp_path, day)
        files = sorted(tmp_path.iterdir())
        for day, epochs in (("mon", []), ("tue", [0])):
            history = train(again := small_model(Adam(0.1)), tmp_path, day, verbose=2)
            said = capsys.readouterr().out
            assert re.match(f"The phase '{day}' has already finished.*nothing is trained", said)
            assert history.epoch == epochs
            assert_identical(again.weights, model.weights)
        assert sorted(tmp_path.iterdir()) == files
        assert train(again, tmp_path, "tue", epochs=2).epoch == [0, 1]

    def test_an_unfinished_phase_is_given_up_with_a_warning(self, tmp_path):
        model, expected = small_model(Adam(0.1)), small_model(Adam(0.1))
        with interrupted():
            train(model, tmp_path, "mon", callbacks=[Stop(2)])
        with pytest.warns(TalwegWarning, match="phase 'mon' in .* is unfinished, after 2 batches"):
            train(model, tmp_path, "tue")
        with pytest.warns(TalwegWarning, match="phase 'mon' was left unfinished.*nothing is train"):
            train(model, tmp_path, "mon")
        expected.fit(*(array[:8] for array in DAYS["mon"]), **IN_ORDER)
        expected.fit(*DAYS["tue"], **IN_ORDER)
        assert_close(model.weights, expected.weights)

    def test_callbacks_start_afresh_also_if_they_are_used_again(self, tmp_path):
        model, log, file = small_model(SGD()), tmp_path / "log.csv", tmp_path / "b.weights.h5"
        saving = callbacks.ModelCheckpoint(file, "loss", 0, True, True, initial_value_threshold=7)
        listed = [callbacks.EarlyStopping("loss", patience=1), callbacks.CSVLogger(log), saving]
        for day, scores, best in (("mon", (1.0, 2.0), 1), ("tue", (9.0, 6.0, 8.0), 6)):
            history = train(model, tmp_path, day, epochs=9, callbacks=[Scores(*scores), *listed])
            assert (tuple(history.history["loss"]), saving.best) == (scores, best)
        assert [row[0] for row in log.read_text().splitlines()] == list("e01012")

    def test_keras_s_averages_are_swapped_out_for_the_next_phase(self, tmp_path):
        def ends_on(folder, *days):
            for day in days:
                model = small_model(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
                listed = [callbacks.SwapEMAWeights(swap_on_epoch=folder == "swapped")]
                listed += [Scores(1.0, 2.0), callbacks.EarlyStopping("loss")]
                train(model, tmp_path / folder, day, epochs=9, callbacks=listed)
            return model

        swapped, live = ends_on("swapped", "mon", "tue"), small_model("sgd")
        ends_on("live", "mon", "tue")
        saver = KeepCheckpoints(tmp_path / "live", "loss").saver
        saver.restore(live, saver.latest()[0], with_optimizer=False)
        assert_close(swapped.weights, live.weights)  # which `fit` has taken for the averages

    def test_each_phase_draws_anew(self, tmp_path):
        class Seen(keras.utils.PyDataset):
            num_batches = 8

            def __getitem__(self, index):
                order.append(index)
                return DAYS["wed"]

        def draw(logs):
            draws.append(np.random.rand())

        def begin(epoch, logs):
            order.clear()

        order, orders, draws, model = [], set(), [], small_model(SGD())
        listed = [callbacks.LambdaCallback(on_epoch_begin=begin, on_train_end=draw)]
        for day in DAYS:
            keeper = KeepCheckpoints(tmp_path, "loss")
            keeper.fit(model, Seen(), phase=day, verbose=0, callbacks=listed)
            orders.add(tuple(order[-8:]))
        assert (len(orders), len(set(draws))) == (3, 3)

    def test_a_run_takes_a_first_phase_and_then_needs_one(self, tmp_path):
        model, keeper = small_model(Adam()), KeepCheckpoints(tmp_path, "loss")
        model.fit(*DAYS["mon"], epochs=2, callbacks=[keeper], **IN_ORDER)
        train(model := small_model(Adam()), keeper, "tue")
        assert (int(model.optimizer.iterations), steps(keeper.saver.best())) == (11, [3])
        keeper, refusal = KeepCheckpoints(tmp_path, "loss"), "the newest is 'tue'.*phase=None"
        with pytest.raises(ValueError, match=refusal):
            train(model, keeper, "wed", phase=None)
        assert keeper.resume(model) == 1
        with pytest.raises(ValueError, match=refusal):
            model.fit(*DAYS["wed"], callbacks=[keeper], **IN_ORDER)

    def test_a_bad_name_is_refused(self, tmp_path):
        model = small_model(SGD())
        for name in ("", " mon", "mon\n", 7, 0, datetime.date(2026, 1, 7)):
            with pytest.raises(ValueError, match=f"`phase` must be.*={re.escape(repr(name))}"):
                train(model, tmp_path, "mon", phase=name)


@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("make", "is_spent_at_once"),
    [
        (lambda: SGD(CosineDecay(0.1, 3)), True),
        (lambda: keras.optimizers.SGD(OneCycle(0.1, 6)), False),
        (lambda: EpochAdam(CosineDecay(0.1, 1)), True),
    ],
)
def test_a_schedule_that_has_run_out_is_named(make, is_spent_at_once, tmp_path):
    model = small_model(make())
    train(model, tmp_path, "mon", callbacks=needed_by(model.optimizer))
    # In tests the warning is an error, so it shows how far the phase had come.
    with pytest.raises(TalwegWarning, match=r"phase 'tue' trains at a rate of about 0.*RunLength"):
        train(model, tmp_path, "tue", callbacks=[*needed_by(model.optimizer), stop := Stop()])
    assert len(stop.seen) == (1 if is_spent_at_once else 5)


@pytest.mark.backend("torch")
def test_only_a_rate_that_stays_at_0_is_warned_of(tmp_path):
    def two_days(folder, optimizer, first=(), second=()):
        train(model := small_model(optimizer), tmp_path / folder, "mon", callbacks=list(first))
        train(model, tmp_path / folder, "tue", callbacks=list(second))

    two_days("a", AdamW(CosineDecay(0.1, 2), LinearWarmup(CosineDecayRestarts(0.1, 3), 2)))
    with pytest.warns(TalwegWarning) as caught:
        two_days("b", SGD(WarmupCosine(0.1)), first=[RunLength()])
    assert any("WarmupCosine has run out" in str(each.message) for each in caught)
    optimizer = SGD(0.1)
    ending = callbacks.LambdaCallback(on_epoch_end=lambda *_: optimizer.learning_rate.assign(0))
    with pytest.warns(TalwegWarning, match="The phase 'tue' has trained at a rate of 0"):
        two_days("c", optimizer, first=[ending])
