"""`RunLength`, seen through weights that move by exactly the rate of each update."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close
from support.catalogue import NESTED, wrap
from support.models import fit, small_model
from support.processes import finish, start_python
from talweg import TalwegWarning
from talweg import schedules as s
from talweg._core import keras_versions
from talweg.callbacks import AdvanceEpoch, KeepCheckpoints, RunLength
from talweg.optimizers import SGD, EpochClock, MovingAverage, Partition, SkipNonFinite

full = pytest.mark.full
KerasSGD = keras.optimizers.SGD


@keras.saving.register_keras_serializable("tests")
def downhill(y, prediction):
    """With inputs and labels of 1, every gradient is -1."""
    return -keras.ops.mean(y * prediction, axis=-1)


def new_model(optimizer, **arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizer, downhill, **arguments)
    return model


class Moves(keras.callbacks.Callback):
    """The moves of the kernel and the bias, in the batches that moved them."""

    def on_train_begin(self, logs=None):
        self.weights = [np.ravel(np.concatenate(self.model.get_weights(), None))]

    def on_train_batch_end(self, batch, logs=None):
        self.weights.append(np.concatenate(self.model.get_weights(), None))

    def of(self, weight):
        moves = np.diff(self.weights, axis=0)[:, weight]
        return moves[moves != 0]


def run(model, batches=4, epochs=2, callbacks=(), y=None, **arguments):
    x, moves = np.ones((batches, 1), "float32"), Moves()
    arguments |= {"callbacks": [RunLength(), *callbacks, moves], "shuffle": False, "verbose": 0}
    model.fit(x, x if y is None else y, 1, epochs, **arguments)
    return moves


def falling():
    return s.WarmupLinear(1.0)


def line(steps):
    return 1 - np.arange(steps) / steps


def accumulating(cls, steps=3):
    return cls(falling(), gradient_accumulation_steps=steps)


def assert_moves(moves, expected, weight=0):
    assert len(moves.of(weight)) == len(expected), moves.of(weight)
    assert_close([moves.of(weight)], [expected], atol=1e-5)


@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("make", "updates"),
    [
        (lambda: accumulating(KerasSGD), (2, 3)),
        pytest.param(lambda: accumulating(SGD), (2, 3), marks=full),
        pytest.param(lambda: SGD(falling()), (8, 8), marks=full),
        pytest.param(lambda: KerasSGD(falling()), (8, 8), marks=full),
        pytest.param(lambda: MovingAverage(accumulating(KerasSGD)), (2, 3), marks=full),
        pytest.param(
            lambda: keras.optimizers.LossScaleOptimizer(accumulating(SGD)), (2, 3), marks=full
        ),
        pytest.param(
            lambda: Partition(
                {"kernel": KerasSGD(falling())}, SGD(falling()), gradient_accumulation_steps=3
            ),
            (2, 3),
            marks=full,
        ),
    ],
)
def test_each_fit_has_the_whole_schedule_in_real_updates(make, updates):
    model = new_model(make())
    for count in updates:  # the second fit finds two micro-batches waiting
        assert_moves(run(model), line(count))


@full
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_step_that_was_compiled_before_has_the_new_length(jit_compile, quick_compiler):
    model = new_model(SGD(s.WarmupLinear(1.0, warmup=0.25)), jit_compile=jit_compile)
    assert_moves(run(model), [0.5, *line(6)])
    assert_moves(run(model, epochs=1), line(3))


@full
def test_parts_have_lengths_of_their_own():
    moves = run(new_model(Partition({"kernel": accumulating(KerasSGD, 2)}, SGD(falling()))))
    assert_moves(moves, line(4))
    assert_moves(moves, line(8), weight=1)


@full
@pytest.mark.skipif(keras_versions.VERSION < (3, 15), reason="Keras has no MultiOptimizer yet")
def test_the_parts_of_a_multi_optimizer_with_a_function():
    kernel, bias = KerasSGD(falling()), accumulating(SGD, 2)
    optimizer = keras.optimizers.MultiOptimizer(lambda v: bias if v.name == "bias" else kernel)
    moves = run(new_model(optimizer))
    assert_moves(moves, line(8))
    assert_moves(moves, line(4), weight=1)


@full
def test_under_every_wrapper_a_config_s_schedule_is_found():
    rate = {"type": "warmup_cosine", "warmup_cosine": {"peak_rate": 0.1}}
    factory = talweg.config.load({"optimizer": {"type": "sgd"}, "learning_rate": rate})
    given = factory.build_optimizer(s.WarmupCosine(0.1, 6))  # its clock has 2 updates an epoch
    learnt, expected = (new_model(wrap(NESTED, o)) for o in (factory.build_optimizer(), given))
    run(learnt, 4, 3, [AdvanceEpoch()])
    with pytest.warns(TalwegWarning, match="nothing to set"):
        run(expected, 4, 3, [AdvanceEpoch()])
    assert_close(learnt.weights, expected.get_weights())


@full
def test_a_weight_decay_counts_updates_under_an_epoch_clock():
    model = new_model(EpochClock(talweg.addons.optimizers.SGDW(s.WarmupLinear(0.5), 0.0)))
    model.set_weights([np.ones((1, 1)), np.ones(1)])
    run(model, callbacks=[AdvanceEpoch()])
    assert_close([model.weights[1]], [[np.prod(1 - 0.5 * line(8))]])


@full
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("batches", "steps_per_epoch", "at_once", "updates"),
    [(5, None, 2, 15), (40, 3, 1, 9), (40, 3, 2, 12), (5, 3, 1, 8)],
)
def test_steps_per_epoch_and_per_execution(batches, steps_per_epoch, at_once, updates):
    model = new_model(SGD(falling()), steps_per_execution=at_once)
    run(model, batches, 3, steps_per_epoch=steps_per_epoch)
    assert int(model.optimizer.iterations.numpy()) == updates
    assert_close([model.weights[1]], [[line(updates).sum()]], atol=1e-5)


@full
def test_a_new_optimizer_has_the_whole_schedule_and_a_trained_one_goes_on():
    assert_moves(run(new_model(SGD(falling())), epochs=5, initial_epoch=3), line(8))
    run(model := new_model(SGD(falling())))
    assert_moves(run(model, epochs=3, initial_epoch=2), line(12)[8:])


@full
@pytest.mark.parametrize("updates_in_an_epoch", [None, 2])
def test_an_epoch_clock_gets_epochs(updates_in_an_epoch):
    model = new_model(EpochClock(accumulating(KerasSGD, 2), updates_in_an_epoch))
    for epochs in (3, 2):
        assert_moves(run(model, 4, epochs, [AdvanceEpoch()]), line(epochs).repeat(2))
    model = new_model(EpochClock(SGD(falling()), updates_in_an_epoch))
    assert_moves(run(model, 2, 4, [AdvanceEpoch()], initial_epoch=2), line(4)[2:].repeat(2))


@full
def test_a_whole_epoch_at_rate_zero_warns():
    model = new_model(talweg.optimizers.EpochAdam(s.WarmupCosine(1.0, warmup=1)))
    with pytest.warns(TalwegWarning, match="a whole epoch trains at a rate of 0"):
        run(model, callbacks=[AdvanceEpoch()])


@full
def test_the_last_part_of_a_join_fills_the_run():
    model = new_model(KerasSGD(s.Join([2.0, falling()], [4]), gradient_accumulation_steps=2))
    assert_moves(run(model, epochs=3), [2, 2, *line(4)])


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch, batch):
        super().__init__()
        self.place = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == self.place:
            raise InterruptedError


def second_stage():
    """It has trained before, so its run does not begin at 0."""
    run(model := new_model(SkipNonFinite(accumulating(SGD, 2))), 3, 1)
    return model


GAPPY = np.array([[1], [np.nan], [1], [1], [1]], "float32")  # so each epoch skips a batch


@pytest.mark.in_turn
@full
@pytest.mark.parametrize("way", ["saver", "load_model", "fit", "fit within an epoch"])
def test_a_resumed_run_equals_an_unbroken_one(way, tmp_path):
    run(unbroken := second_stage(), 5, 4, y=GAPPY)
    keeper = KeepCheckpoints(tmp_path, "loss", keep_best=0, save_freq=3 if " " in way else "epoch")
    model, x = new_model(SkipNonFinite(accumulating(SGD, 2))), np.ones((5, 1))
    arguments = {"batch_size": 1, "epochs": 4, "shuffle": False, "verbose": 0}
    if way.startswith("fit"):
        with pytest.raises(InterruptedError):
            keeper.fit(second_stage(), x, GAPPY, callbacks=[RunLength(), Crash(2, 3)], **arguments)
        keeper.fit(model, x, GAPPY, callbacks=[RunLength()], **arguments)
    else:
        with pytest.raises(InterruptedError):
            run(second_stage(), 5, 4, [keeper, Crash(2, 0)], GAPPY)
        if way == "saver":
            assert keeper.resume(model) == 2
        else:
            model = keras.saving.load_model(keeper.saver.latest()[0].path)
        run(model, 5, 4, y=GAPPY, initial_epoch=2)
    assert_close(model.weights, unbroken.get_weights())


@pytest.mark.in_turn
@pytest.mark.parametrize(
    "skipper",
    [
        "SkipNonFinite",
        pytest.param("LossScaleOptimizer", marks=full),
        pytest.param("KerasLossScale", marks=full),
    ],
)
def test_a_run_that_has_only_skipped_so_far_keeps_its_length(skipper, tmp_path):
    def fit(*callbacks):
        model = new_model(wrap(skipper, SGD(schedule := falling())))
        x, y = np.ones((20, 1)), np.array([np.nan] * 2 + [1] * 18)[:, None]
        keeper = KeepCheckpoints(tmp_path, "loss", keep_best=0, save_freq=save_freq)
        keeper.fit(model, x, y, batch_size=1, shuffle=False, callbacks=callbacks, verbose=0)
        return model, schedule

    save_freq = 2
    with pytest.raises(InterruptedError):
        fit(RunLength(), Crash(0, 2))
    save_freq = "epoch"
    model, schedule = fit(RunLength())
    assert schedule.length == 20
    assert_close([model.weights[1]], [[line(20)[:18].sum()]], atol=1e-5)


@full
def test_a_new_optimizer_does_not_go_on_with_the_run_of_a_used_schedule():
    run(new_model(SkipNonFinite(SGD(schedule := falling()))))
    assert_moves(run(new_model(SkipNonFinite(SGD(schedule))), initial_epoch=1), line(4))


@full
def test_a_resume_late_in_the_run_fits_a_warm_up_longer_than_the_rest(tmp_path):
    def fit(*callbacks):
        model, x = new_model(KerasSGD(s.WarmupLinear(1.0, warmup=6))), np.ones((4, 1))
        keeper = KeepCheckpoints(tmp_path, "loss", keep_best=0, save_freq=1)
        keeper.fit(model, x, x, batch_size=1, epochs=2, callbacks=callbacks, verbose=0)
        return model

    with pytest.raises(InterruptedError):
        fit(RunLength(), Crash(1, 2))
    assert_close([fit(RunLength()).weights[1]], [[sum(range(6)) / 6 + 1 + 0.5]])


ON_TWO_DEVICES = """
import contextlib, os
if os.environ["KERAS_BACKEND"] == "jax":
    import jax
    jax.config.update("jax_num_cpu_devices", 2)
    import keras
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    scope = contextlib.nullcontext
else:
    import tensorflow as tf
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
import keras, numpy as np, talweg

for cls, steps in ((talweg.optimizers.SGD, 2), (keras.optimizers.SGD, None)):
    with scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        optimizer = cls(talweg.schedules.WarmupLinear(1.0), gradient_accumulation_steps=steps)
        model.compile(optimizer, lambda y, prediction: -prediction[:, 0])
    x, expected = np.ones((8, 1)), 0
    for epochs in (2, 1):
        model.fit(x, x, 2, epochs, callbacks=[talweg.callbacks.RunLength()], verbose=0)
        expected += (epochs * 4 // (steps or 1) + 1) / 2
        np.testing.assert_allclose(model.get_weights()[1], expected, 1e-5)
"""


@full
@pytest.mark.backend("jax", "tensorflow")
def test_replicas_count_global_batches(tmp_path):
    finish(start_python(ON_TWO_DEVICES, tmp_path))


@full
def test_an_epoch_that_is_repeated_after_a_stop_does_not_overrun():
    with pytest.raises(InterruptedError):
        run(model := new_model(SGD(falling())), callbacks=[Crash(1, 1)])
    assert_moves(run(model, initial_epoch=1), line(8)[4:])


@full
def test_the_length_is_saved_and_can_be_replaced(tmp_path):
    new_model(SGD(s.WarmupLinear(1.0, final_rate=0.5))).save(path := tmp_path / "a.keras")
    run(model := keras.saving.load_model(path))
    model.save(path)
    model = keras.saving.load_model(path)
    assert_close([model.optimizer.learning_rate], [0.5])
    assert_moves(run(model, epochs=1), 0.5 + line(4) / 2)


@pytest.mark.parametrize("cls", [SGD, pytest.param(KerasSGD, marks=full)])
def test_a_missing_callback_is_an_error_and_later_a_warning(cls):
    x = np.ones((4, 1))
    with pytest.raises(ValueError, match=r"talweg.callbacks.RunLength\(\)"):
        (model := new_model(cls(falling()))).fit(x, x, 1, verbose=0)
    assert_moves(run(model), line(8))
    with pytest.warns(TalwegWarning, match="an earlier `fit` gave it, 8 steps"):
        model.fit(x, x, 1, verbose=0)


def test_data_of_unknown_length_is_refused():
    batches = ((np.ones((1, 1)), np.ones((1, 1))) for _ in range(4))
    with pytest.raises(ValueError, match="steps_per_epoch"):
        new_model(SGD(falling())).fit(batches, callbacks=[RunLength()], shuffle=False, verbose=0)


class Halved(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule):
        self.schedule = schedule

    def __call__(self, step):
        return self.schedule(step / 2)


def shared_by_two_clocks():
    return Partition({"kernel": SGD(one := falling(), gradient_accumulation_steps=2)}, SGD(one))


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(s.WarmupCosine(1, warmup=10)), "has 8 steps. Received: warmup=10"),
        (lambda: SGD(s.Join([1, falling()], [8])), "ends before WarmupLinear"),
        (lambda: SGD(Halved(falling())), "which steps Halved passes on"),
        (shared_by_two_clocks, "Create a schedule for each"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        run(new_model(make()))


@full
@pytest.mark.backend("torch")
def test_several_updates_in_a_batch_warn():
    model = new_model(SGD(falling()))
    step = model.train_step
    model.train_step = lambda batch: step(batch) and step(batch)
    with pytest.warns(TalwegWarning, match="has run past its 8 steps"):
        run(model)


def test_a_log_that_is_listed_first_misses_no_step():
    model = small_model(talweg.optimizers.Monitored(SGD(s.WarmupCosine(0.1))))
    fit(model, size=4, epochs=2, callbacks=[talweg.callbacks.LogOptimizer(), RunLength()])
    assert model.history.history["learning_rate"] == pytest.approx([0.1, 0.05])


@pytest.mark.full
def test_the_length_of_an_interrupted_fit_is_not_kept_silently():
    model = small_model(SGD(s.WarmupCosine(0.1)))
    crash = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(model, size=4, epochs=2, callbacks=[RunLength(), crash])
    with pytest.warns(talweg.TalwegWarning, match="an earlier `fit`"):
        fit(model, size=4)
