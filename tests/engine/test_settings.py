"""A setting that is changed takes effect at the next step, or raises."""

import dataclasses

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_close, assert_identical, compiled_apply, tensor, variable
from support.catalogue import in_full
from support.models import fit, small_model
from talweg import TalwegWarning, optimizers
from talweg.engine import RuleOptimizer
from talweg.optimizers import SGD, Adam, LazyAdam, MovingAverage, SkipNonFinite

HALVING = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)


@pytest.mark.full("torch")
def test_a_numpy_number_between_fused_steps():
    weight, optimizer = variable([0.0, 0.0]), SGD(1.0, momentum=0.25, jit_compile=True)
    for momentum in (np.float64(0.25), np.float64(0.5), np.float32(0.75)):
        optimizer.momentum = momentum
        optimizer.apply([tensor([1, 1])], [weight])
    assert_identical([weight], [[-4.625] * 2])


@dataclasses.dataclass
class Gain:
    value: float


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: [1.0], lambda gain: gain.__setitem__(0, 3.0), lambda gain: gain[0]),
        in_full(lambda: np.ones(1), lambda gain: gain.fill(3.0), lambda gain: float(gain[0])),
        in_full(lambda: Gain(1.0), lambda gain: setattr(gain, "value", 3.0), lambda g: g.value),
    ],
    ids=["list", "array", "object"],
)
def test_a_kernel_is_keyed_on_arguments_of_any_type(make, change, read):
    class Geared(RuleOptimizer):
        def __init__(self, gain, **options):
            super().__init__(1.0, **options)
            self.gain = gain

        def rule(self, gradient, weight, state, step):
            return weight - read(self.gain) * gradient, state

    weight, optimizer = variable([0.0, 0.0]), Geared(make(), jit_compile=True)
    optimizer.apply([tensor([1, 1])], [weight])
    change(optimizer.gain)
    optimizer.apply([tensor([1, 1])], [weight])
    assert_identical([weight], [[-4.0] * 2])


class Decays(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.weight_decay = 0.1 / (1 + batch)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SkipNonFinite(SGD(0.5, weight_decay=0.1)),
        lambda: MovingAverage(keras.optimizers.SGD(0.5, weight_decay=0.1)),
        in_full(lambda: optimizers.LARS(0.5, 0.0, 0.1, exclude_from_layer_adaptation=[""])),
    ],
    ids=["ours", "foreign", "decaying for itself"],
)
@pytest.mark.parametrize("is_compiled", [False, in_full(True)])
def test_a_callback_sets_the_weight_decay(make, is_compiled):
    jit_compile = (is_compiled and BACKEND == "tensorflow") or "auto"
    model = small_model(make(), jit_compile=jit_compile)
    unused_row = model.get_weights()[0][-1]
    table = fit(model, callbacks=[Decays()])[0]
    assert_close([table[-1]], [unused_row * np.prod(1 - 0.5 * 0.1 / np.arange(1, 7))])


@pytest.mark.backend("jax", "tensorflow")
def test_a_scheduled_decay_is_not_compiled_again_and_again():
    weight, optimizer = variable([1.0]), SGD(1.0, weight_decay=0.5)
    apply = compiled_apply(optimizer, [weight])
    for decay in (0.5, 0.25, 0.75, 0.5):
        optimizer.weight_decay = decay
        apply([tensor([0.0])])
    assert_identical([weight], [[0.5 * 0.75 * 0.25 * 0.5]])
    assert len(apply.traces) == 1 + (BACKEND == "jax")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda o: setattr(o.inner_optimizer, "momentum", 0.25), [-2.25, -1.375]),
        (lambda o: setattr(o, "average_decay", 0.0), [-2.5, -2.5]),
        in_full(lambda o: setattr(o, "clipvalue", 0.5), [-2.0, -1.25]),
        in_full(lambda o: setattr(o, "weight_decay", 0.5), [-2.0, -1.25]),
    ],
    ids=["momentum", "average_decay", "clipvalue", "a first weight_decay"],
)
def test_no_compiled_step_goes_on_with_an_old_setting(change, expected):
    weight, optimizer = variable([0.0]), MovingAverage(SGD(1.0, momentum=0.5), 0.5)
    apply = compiled_apply(optimizer, [weight])
    apply([tensor([1.0])])
    change(optimizer)
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match=r"before `\w+=0\.\d+` was set.*`model.compile` again"):
            apply([tensor([1.0])])
        apply = compiled_apply(optimizer, [weight])
    apply([tensor([1.0])])
    assert_identical([weight, *optimizer.averages()], np.array(expected)[:, None])


def test_a_lazy_average_keeps_the_old_decay_for_the_steps_before_a_change():
    table, optimizer = variable([[0.0], [0.0]]), MovingAverage(SGD(1.0, lazy=True), 0.5)
    for row in (0, 1):
        optimizer.apply([talweg.Rows([row], [[-4.0]])], [table])
    optimizer.average_decay = 1.0
    assert_identical(optimizer.averages(), [[[3.0], [2.0]]])


def test_snapshots_keep_their_weight_when_the_period_changes():
    weight, optimizer = variable([0.0], "kernel"), optimizers.SWA(SGD(1.0), 0, 4)
    for update in range(1, 8):
        optimizer.average_period = 4 if update < 6 else 1
        optimizer.apply([tensor([-1.0])], [weight])
    assert_close(optimizer.averages(), [[np.mean([1, 5, 6, 7])]])


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (SGD, "momentum", 0.5, "decides which state"),
        (Adam, "amsgrad", True, "decides which state"),
        (Adam, "rowwise", True, "decides which state"),
        (Adam, "lazy", True, "decides which state"),
        (Adam, "use_ema", True, "decides which state"),
        (Adam, "state_dtype", "bfloat16", "decides which state"),
        (Adam, "gradient_accumulation_steps", 2, "decides which state"),
        (Adam, "weight_decay", -1.0, "0 or more"),
        (optimizers.LAMB, "cautious", True, "element-wise"),
        (lambda: optimizers.LatestAverage("sgd", 2, 2), "window", 3, "decides which state"),
        (lambda: optimizers.Lookahead("sgd"), "sync_period", 0, "1 or more"),
        (lambda: MovingAverage("sgd"), "average_decay", 1.5, r"in \[0, 1\]"),
        (lambda: optimizers.Partition({}, "sgd"), "weight_decay", 0.5, "given to a part"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_undone(make, name, value, message):
    optimizer = make()
    optimizer.build([variable([[1.0, 1.0]])])
    old = getattr(optimizer, name)
    with pytest.raises(ValueError, match=f"{message}.*{name}={value!r}"):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == old


@pytest.mark.parametrize("name", ["beta_1", "gradient_accumulation_steps"])
def test_an_inner_setting_on_a_wrapper_is_refused(name):
    with pytest.raises(AttributeError, match=rf"inner_optimizer.*{name}=2"):
        setattr(MovingAverage(SkipNonFinite("adam")), name, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(HALVING),
        in_full(lambda: MovingAverage(keras.optimizers.SGD(HALVING)), on=["jax"]),
        in_full(
            lambda: optimizers.Partition({"bias": keras.optimizers.SGD(HALVING)}, SGD(HALVING))
        ),
    ],
)
def test_a_scheduler_callback_over_a_schedule(make):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 4)
    expected = small_model(SGD(keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.5)))
    assert_close(fit(small_model(make()), callbacks=[scheduler]), fit(expected))


def test_a_number_scales_a_rate_that_is_a_function():
    weight, optimizer = variable([0.0]), SGD(lambda: 2.0)
    optimizer.learning_rate = 0.5
    optimizer.apply([tensor([1.0])], [weight])
    assert_identical([weight], [[-0.5]])


@pytest.fixture(scope="module", params=["rule", in_full("wrappers"), in_full("partition")])
def saved_run(request, tmp_path_factory):
    def new(rate):
        if request.param == "partition":
            return small_model(optimizers.Partition({"table": LazyAdam(rate)}, Adam(rate)))
        inner = LazyAdam(rate)
        return small_model(
            inner if request.param == "rule" else SkipNonFinite(MovingAverage(inner))
        )

    model, path = new(0.05), tmp_path_factory.mktemp("run") / "run.weights.h5"
    fit(model)
    model.save_weights(path)
    return new, path, fit(model, seed=2)


def test_a_loaded_rate_warns_and_reads_what_it_will_be(saved_run):
    new, path, expected = saved_run
    with pytest.warns(TalwegWarning, match="to 0.05, in place of 1e-05"):
        (model := new(1e-5)).load_weights(path)
    assert_close([model.optimizer.learning_rate, model.optimizer.iterations], [0.05, 6])
    assert_identical(fit(model, seed=2), expected)


@pytest.mark.in_turn
@pytest.mark.parametrize("is_saved_again", [False, in_full(True)])
def test_an_assignment_after_a_load_stands(saved_run, is_saved_again, tmp_path):
    new, path, _ = saved_run
    (model := new(0.05)).load_weights(path)
    model.optimizer.learning_rate, before = 0.0, model.get_weights()
    if is_saved_again:
        model.save_weights(tmp_path / "again.weights.h5")
        with pytest.warns(TalwegWarning, match="to 0, in place of 0.05"):
            (model := new(0.05)).load_weights(tmp_path / "again.weights.h5")
    assert_identical(fit(model), before)
    assert int(model.optimizer.iterations.numpy()) == 12


def test_a_schedule_that_is_assigned_after_a_load_keeps_the_state():
    saved, loaded, weight = Adam(0.5), Adam(0.5), variable([1.0])
    saved.apply([tensor([1.0])], [weight])
    saved.save_own_variables(store := {})
    loaded.load_own_variables(store)
    loaded.learning_rate = HALVING
    loaded.build([weight])
    assert_close([loaded.learning_rate, *loaded.variables[1:3]], [0.25, [0.1], [0.001]])


def test_state_that_turns_out_not_to_fit_leaves_nothing_behind():
    saved, loaded = Adam(0.5), Adam(0.125)
    saved.apply([tensor([1.0])], [variable([1.0])])
    saved.save_own_variables(store := {})
    with pytest.warns(TalwegWarning, match="to 0.5"):
        loaded.load_own_variables(store)
    with pytest.warns(TalwegWarning, match="does not fit"):
        loaded.build([variable([1.0, 2.0])])
    assert_identical([loaded.learning_rate, loaded.iterations], [0.125, 0])


@pytest.mark.backend("tensorflow")
def test_a_training_step_can_still_be_exported(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.weight, module.optimizer = variable([1.0]), SGD(1.0, weight_decay=0.5)
    module.optimizer.build([module.weight])

    @tf.function(input_signature=[tf.TensorSpec((1,))])
    def step(gradient):
        module.optimizer.apply([gradient], [module.weight])
        return tf.identity(module.weight)

    module.step = step
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_identical([loaded.step(tensor([2.0]))], [[-1.5]])


def test_an_epoch_clock_checks_its_changed_setting():
    optimizer = talweg.optimizers.EpochClock("sgd", steps_per_epoch=3)
    with pytest.raises(ValueError, match="steps_per_epoch=0"):
        optimizer.steps_per_epoch = 0
    assert optimizer.steps_per_epoch == 3


class Dial(keras.optimizers.schedules.LearningRateSchedule):
    """Holds its variable where no look at a function's names would find it."""

    def __init__(self):
        self.value = keras.Variable(0.5, trainable=False)

    def __call__(self, step):
        return self.value * 1.0

    def read(self):
        return self.value


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda dial: SGD(dial), 0.25),
        (lambda dial: SGD(dial.read), 0.25),
        (lambda dial: MovingAverage(keras.optimizers.SGD(dial)), 0.25),
        (lambda dial: talweg.addons.optimizers.SGDW(0.0, lambda: dial.value * 1.0), 0.25),
        (lambda dial: talweg.addons.optimizers.SGDW(dial.read, 0.0), 0.375),
    ],
    ids=["schedule", "method", "wrapped", "lambda", "decay"],
)
def test_a_compiled_step_follows_a_variable_behind_a_setting(make, expected):
    dial, weight = Dial(), variable([1.0], "kernel")
    apply = compiled_apply(make(dial), [weight])
    apply([tensor([1.0])])
    dial.value.assign(0.25)
    apply([tensor([1.0])])
    assert_close([weight], [[expected]])


@pytest.mark.backend("jax")
def test_a_setting_cannot_read_the_model_within_fit():
    model = small_model(SGD(lambda: 0.1 * keras.ops.sum(model.weights[-1])))
    model.weights[-1].trainable = False
    with pytest.raises(ValueError, match="belongs to the model"):
        fit(model)
