"""Groups in the engine. The expected values come from optimizers that have no groups."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import keras
import numpy as np
import pytest

import talweg
from support import catalogue
from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import cases, each_in_full, in_full
from support.models import data, fit, small_model
from talweg.engine import RuleOptimizer
from talweg.groups import Group
from talweg.optimizers import LAMB, SGD, Adam, AdamW, AdamWeightDecay, MovingAverage, Partition

RATE, DECAY = 0.0625, 0.125
SCALES = {"embeddings": (0.5, 2.0), "kernel": (3.0, 0.0), "held": (0.0, 1.0), "plain": (1.0, 1.0)}


def new_weights(shape=(5, 3)):
    generator = np.random.default_rng(0)
    return [variable(generator.normal(size=shape), name) for name in SCALES]


def new_groups():
    """The table's scales are the product of two groups'."""
    return [
        Group("embeddings|kernel", 2.0),
        Group("embeddings", 0.25, 2.0),
        Group("kernel", 1.5, 0.0),
        Group("held", 0.0),
    ]


def gradients(step, shape=(5, 3)):
    values = np.random.default_rng(step).normal(size=(len(SCALES), *shape))
    rows = talweg.Rows(
        keras.ops.convert_to_tensor(np.int32([step, 4, step])), tensor(values[0, :3])
    )
    return [rows, *map(tensor, values[1:])]


def check_against_separate_optimizers(make, shape=(5, 3), compiles=True):
    ours, theirs = new_weights(shape), new_weights(shape)
    grouped = make(learning_rate=RATE, weight_decay=DECAY, groups=new_groups())
    apply = (
        compiled_apply(grouped, ours, xla=False) if compiles else lambda g: grouped.apply(g, ours)
    )
    separate = [
        make(learning_rate=RATE * rate, weight_decay=DECAY * decay)
        for rate, decay in SCALES.values()
    ]
    for step in range(3):
        apply(gradients(step, shape))
        for place in (0, 1, 3):
            separate[place].apply([gradients(step, shape)[place]], [theirs[place]])
    assert_close(ours, theirs)
    assert_identical(ours[2:3], theirs[2:3])
    untouched = make(learning_rate=RATE, weight_decay=DECAY)
    untouched.build(theirs)
    assert_identical(*(o._parameters[2].slots.values() for o in (grouped, untouched)))
    return grouped


@pytest.mark.filterwarnings("ignore:lazy=True found no table")  # the separate optimizers
@each_in_full(catalogue.ELEMENT_WISE, quick={"Adam", "SGD-momentum"})
@pytest.mark.in_turn
def test_each_group_trains_as_under_its_own_optimizer(make):
    unclipped = {"gradient_clip_norm": 0} if make.func is AdamWeightDecay else {}
    check_against_separate_optimizers(partial(make, lazy=True, **unclipped))


@pytest.mark.parametrize("jit_compile", [False, in_full(True)])
@pytest.mark.parametrize("shape", [(60, 70), in_full((300, 250))])
def test_fused_steps(jit_compile, shape):
    """Small tensors share one call, in which their sets lie side by side; large ones do not."""
    check_against_separate_optimizers(
        lambda **arguments: AdamW(jit_compile=jit_compile, **arguments), shape, BACKEND != "jax"
    )


class Branching(RuleOptimizer):
    """Its `prepare` works for one rate only, and stores something that depends on it."""

    def scalars(self):
        return {"travelled": 0.0}

    def prepare(self, scalars, step):
        rate = keras.ops.cond(
            step.learning_rate > 0.1,
            lambda: step.learning_rate * 0 + 0.1,
            lambda: step.learning_rate,
        )
        return {"rate": rate, "travelled": scalars["travelled"] + step.learning_rate}

    def rule(self, gradient, weight, state, step):
        return weight - step.shared["rate"] * gradient, state


def test_a_users_rule_prepares_for_each_set_by_itself():
    grouped = check_against_separate_optimizers(Branching)
    assert_close([grouped._stage.scalars["travelled"]], [3 * RATE])


WHOLE_TENSOR = {name: make for name, make in catalogue.RULES.items() if make.func.whole_tensor_need}


@each_in_full(WHOLE_TENSOR, quick={"LAMB"})
def test_a_whole_tensor_rule_scales_its_final_step(make):
    ours, theirs, start = new_weights()[1:], new_weights()[1:], snapshot(new_weights()[1:])
    grouped, plain = make(groups=[Group("kernel", 3.0), Group("held", 0.0)]), make()
    for step in range(3):
        before = snapshot(theirs)
        for weight, value in zip(ours, before, strict=True):
            weight.assign(value)
        grouped.apply(gradients(step)[1:], ours)
        plain.apply(gradients(step)[1::2], theirs[::2])  # what is held counts in no survey
        moves = np.subtract(snapshot(theirs), before)
        assert_close(ours, before + moves * np.reshape([3, 0, 1], (3, 1, 1)))
    assert np.any(snapshot(theirs)[0] != start[0])


def test_tables_of_different_groups_share_one_kernel():
    tables = [variable(np.ones((5, 3))) for _ in range(3)]
    groups = [Group(table, scale) for table, scale in zip(tables, (0.5, 0.0, 2.0), strict=True)]
    optimizer = SGD(0.25, lazy=True, groups=groups)
    rows = talweg.Rows(keras.ops.convert_to_tensor(np.int32([1])), tensor(np.ones((1, 3))))
    compiled_apply(optimizer, tables, xla=False)([rows] * 3)
    assert [table[:2, 0].tolist() for table in snapshot(tables)] == [[1, 0.875], [1, 1], [1, 0.5]]
    if talweg.kernels.library.why_unavailable() is None:
        reasons = {path.reason for path in optimizer.table_paths()}
        assert reasons <= {None, talweg.backend.row_kernels.NOT_ON_CPU}


def test_one_norm_clips_all_groups():
    weights = [variable([0.0], "a"), variable([0.0], "b")]
    optimizer = SGD(1.0, global_clipnorm=1.0, groups=[Group("a", 2.0)])
    optimizer.apply([tensor([3.0]), tensor([4.0])], weights)
    assert_close(weights, [[-1.2], [-0.8]])


def test_a_held_weight_is_spared_its_constraint_and_nan():
    weights = [variable([[-1.0], [-2.0]], name) for name in ("embeddings", "kernel")]
    for weight in weights:
        weight.constraint = keras.constraints.NonNeg()
    optimizer = Adam(1.0, lazy=True, groups=[Group(".", 0.0)])
    optimizer.apply([talweg.Rows([0], [[np.nan]]), tensor([[np.nan], [1.0]])], weights)
    assert_identical(weights, [[[-1.0], [-2.0]]] * 2)
    optimizer.groups[0].rate_scale = 1.0
    optimizer.apply([talweg.Rows([0], [[1.0]]), tensor([[1.0], [1.0]])], weights)
    assert_identical(weights, [[[0.0], [0.0]]] * 2)


def test_a_new_scale_takes_effect_without_a_new_trace():
    weight, original = variable([0.0], "kernel"), Group("kernel", 0.0)
    optimizer = SGD(1.0, groups=[original])
    apply = compiled_apply(optimizer, [weight])
    apply([tensor([1.0])])
    traces = len(apply.traces)
    for group, scale in ((optimizer.groups[0], 0.1), (original, 2.0)):
        group.rate_scale = scale
        apply([tensor([1.0])])
        assert optimizer.groups[0].rate_scale == scale
    assert_close([weight], [[-2.1]])
    assert len(apply.traces) == traces


@pytest.mark.stack
@pytest.mark.parametrize("what", ["scale", "rate"])
def test_a_callback_that_never_touches_its_model_is_heard(what):
    """On JAX, `fit` keeps the state to itself until a callback asks for the model."""
    optimizer = SGD(0.1, lazy=True, groups=[Group(".")])

    def halt(batch, logs):
        if what == "scale":
            optimizer.groups[0].rate_scale = 0.0
        else:
            optimizer.learning_rate = 0.0

    halted = fit(
        small_model(optimizer), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=halt)]
    )
    assert_close(halted, fit(small_model(SGD(0.1, lazy=True)), steps_per_epoch=1))


WRAPPED = {"none": None} | {name: name for name in (*catalogue.WRAPPER_NAMES, catalogue.NESTED)}


@pytest.mark.parametrize("names", cases(WRAPPED, quick={"MovingAverage"}))
@pytest.mark.in_turn
def test_unfreezing_survives_saving(names, tmp_path):
    def new_model():
        model = small_model("sgd")
        groups = [Group(model.get_layer("table"), 0.0), Group("bias", 4.0, 0.0)]
        optimizer = AdamW(0.05, 0.1, lazy=True, groups=groups, gradient_accumulation_steps=2)
        model.compile(catalogue.wrap(names, optimizer) if names else optimizer, "mse")
        return model, optimizer

    (model, optimizer), path = new_model(), tmp_path / "model.keras"
    start = snapshot(model.weights)
    assert_identical(fit(model)[:1], start[:1])
    optimizer.groups[0].rate_scale = 0.3
    model.save(path)
    model.save_weights(tmp_path / "model.weights.h5")
    rebuilt, its_optimizer = new_model()
    with pytest.warns(talweg.TalwegWarning, match="rate_scale=0.3"):
        rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert its_optimizer.groups[0].rate_scale == 0.3
    expected = fit(model)
    assert np.any(expected[0] != start[0])
    assert_close(fit(keras.saving.load_model(path)), expected)
    assert_close(fit(rebuilt), expected)


@pytest.mark.filterwarnings("ignore:The loaded optimizer state sets")
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, in_full(MovingAverage)])
def test_a_scale_that_is_set_after_loading_stands(wrap, tmp_path):
    saved = small_model(wrap(Adam(groups=[Group("table", 0.5)])))
    fit(saved, size=4)
    saved.save_weights(tmp_path / "model.weights.h5")
    optimizer = Adam(groups=[Group("table")])
    model = small_model(wrap(optimizer))
    model.load_weights(tmp_path / "model.weights.h5")
    optimizer.groups[0].rate_scale = 0.0
    assert_identical(fit(model, size=4)[:1], saved.weights[:1])


@pytest.mark.full
def test_a_killed_run_of_gradual_unfreezing_equals_an_unbroken_one(tmp_path):
    def train(folder, crashes=False):
        optimizer = Adam(0.05, lazy=True, groups=[Group("table", 0.0)])
        model = small_model(MovingAverage(optimizer))

        def at_batch(batch, logs):
            if batch == 2:
                optimizer.groups[0].rate_scale += 0.25
            assert not (crashes and batch == 4)

        keeper = talweg.callbacks.KeepCheckpoints(folder, "loss", save_freq=1)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=at_batch)]
        keeper.fit(model, *data(), batch_size=4, epochs=2, verbose=0, callbacks=callbacks)
        return snapshot(model.weights + model.optimizer.variables)

    with pytest.raises(AssertionError):
        train(tmp_path / "broken", crashes=True)
    assert_identical(train(tmp_path / "broken"), train(tmp_path / "unbroken"))


def test_groups_of_variables_with_the_same_path_survive_copying():
    weights = [variable([0.0], "kernel"), variable([0.0], "kernel")]
    optimizer = SGD(1.0, groups=[Group(weights[1], 2.0)])
    optimizer.build(weights)
    for duplicate in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        others = [variable([0.0], "renamed"), variable([0.0], "renamed")]
        duplicate.apply([tensor([1.0])] * 2, others)
        assert_identical(others, [[-1.0], [-2.0]])


@pytest.mark.filterwarnings("ignore:The loaded optimizer state sets")
@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("other", ["a", "c"])
def test_no_group_is_loaded_with_the_scales_of_another(is_built, other):
    weights, store = [variable([0.0], name) for name in "abc"], {}
    (saved := SGD(1.0, 0.5, groups=[Group("a", 0.0), Group("b", 4.0)])).build(weights)
    saved.save_own_variables(store)
    optimizer = SGD(1.0, 0.5, groups=[Group("b", 2.0), Group(other, 3.0)])
    with nullcontext() if other == "a" else pytest.warns(talweg.TalwegWarning, match="not loaded"):
        if is_built:
            optimizer.build(weights)
        optimizer.load_own_variables(store)
        optimizer.apply([tensor([1.0])] * 3, weights)
    assert_identical(weights, [[0], [-4], [-1]] if other == "a" else [[-1], [-2], [-3]])


@pytest.mark.once
def test_a_copy_of_a_layer_s_group_covers_lora():
    (layer := keras.layers.Dense(2, use_bias=False)).build((1, 2))
    optimizer = SGD(groups=[copy.deepcopy(Group(layer, 0.0))])
    layer.enable_lora(1)
    before = snapshot(weights := layer.trainable_weights)
    optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    assert_identical(weights, before)


def test_two_optimizers_do_not_share_their_scales():
    groups = [Group("kernel", 0.5)]
    first, second = SGD(groups=groups), SGD(groups=groups)
    first.groups[0].rate_scale = 2.0
    assert [each[0].rate_scale for each in (groups, second.groups)] == [0.5, 0.5]


@pytest.mark.once
def test_what_matches_nothing_warns_and_quotes_itself():
    weights = [variable([1.0], "kernel"), variable([1.0], "bias")]
    with pytest.warns(talweg.TalwegWarning, match="'haed' matches none.*'kernel'"):
        SGD(groups=[Group(["kernel", "haed"], 2.0)]).build(weights)
    with pytest.warns(talweg.TalwegWarning, match="decay_scale=2.* no decay"):
        SGD(groups=[Group("kernel", decay_scale=2.0)]).build(weights)
    with pytest.warns(talweg.TalwegWarning, match="frozen"):
        SGD(groups=[Group(variable([1.0], trainable=False))]).build(weights)
    with pytest.warns(talweg.TalwegWarning, match="'LayerNorm' matches none"):
        LAMB(exclude_from_weight_decay=["bias", "LayerNorm"]).build(weights)
    (optimizer := AdamW()).exclude_from_weight_decay(var_names=["bias", "gama"])
    with pytest.warns(talweg.TalwegWarning, match="'gama' matches none"):
        optimizer.build(weights)
    partition = Partition({"kernel": MovingAverage(AdamW())}, AdamW())
    partition.exclude_from_weight_decay(var_names=["bias"])
    partition.build(weights)  # it is enough that one part has a match


@pytest.mark.once
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Group("a", -1), "rate_scale=-1"),
        (lambda: Group("a", decay_scale=float("nan")), "decay_scale=nan"),
        (lambda: Group(3), "select=3"),
        (lambda: Group("("), "regular expressions"),
        (lambda: SGD(groups=["head"]), "groups='head'"),
        (lambda: setattr(Group("a"), "rate_scale", "2"), "rate_scale='2'"),
        (
            lambda: setattr(
                small_model(SGD()).fit(*data(4), verbose=0).model.optimizer, "groups", []
            ),
            "built",
        ),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(ValueError, match=message):
        action()
