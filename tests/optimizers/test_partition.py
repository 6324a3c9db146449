"""`Partition`, and the two `MultiOptimizer`s beneath a wrapper, against plain NumPy."""

import re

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
from support.catalogue import WRAPPER_NAMES, cases, in_full, wrap
from support.models import data, fit, small_model
from talweg import TalwegWarning
from talweg.callbacks import AdvanceEpoch, UseAverages
from talweg.optimizers import SGD, Adam, EpochClock, LazyAdam, MovingAverage, Partition

LARGE = 200_000  # rows, at which a table off the fast path warns
STAIRS = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 0.5, 0.25])


def ours(first, rest, weights):
    return Partition({"first": first}, rest)


def of_keras(first, rest, weights):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(rest, {"first": first}))


def of_addons(first, rest, weights):
    specs = [{"optimizer": rest, "weights": ["second"]}, {"optimizer": first, "weights": ["first"]}]
    return talweg.addons.optimizers.MultiOptimizer(optimizer_specs=specs)


each_kind = pytest.mark.parametrize("kind", [ours, of_keras, of_addons])


def two_weights():
    return [variable([0.0], "first"), variable([0.0], "second")]


def rates(*optimizers):
    return [float(keras.ops.convert_to_numpy(o.learning_rate)) for o in optimizers]


def test_the_first_match_wins_among_patterns_layers_and_variables():
    layer = keras.layers.Dense(1, name="head")
    layer.build((None, 1))
    weights = [variable([0.0], "Table"), *layer.weights, variable([0.0], "other")]
    before = snapshot(weights)
    parts = [(layer.bias, SGD(1.0)), ([layer], SGD(2.0)), (re.compile("table", re.I), SGD(3.0))]
    optimizer = Partition(parts, default=keras.optimizers.SGD(4.0))
    optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    assert_close(weights, [old - rate for old, rate in zip(before, [3, 2, 1, 4], strict=True)])
    assert rates(*optimizer.parts, optimizer.default) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"frist": "sgd"}, "'frist' matches none of .* 'first', 'second'"),
        ([(["first", "thrid"], "sgd")], "'thrid' matches none"),
        ({"s": "sgd", "first": "adam"}, "'first' gets no variable"),
    ],
)
def test_an_entry_without_effect_warns(parts, message):
    with pytest.warns(TalwegWarning, match=message):
        Partition(parts, "sgd").build(two_weights())


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"(": "sgd"}, {}, r"`parts`.*'\('"),
        ({3: "sgd"}, {}, "layers or variables.*3"),
        (["sgd"], {}, r"pairs. Received: parts=\['sgd'\]"),
        ({}, {"weight_decay": 0.1}, "`weight_decay` must be given to a part"),
        ({}, {"clipnorm": -1}, "clipnorm=-1"),
        ({"a": SGD(loss_scale_factor=2.0)}, {}, "the loss is shared"),
        (
            {"a": SGD(gradient_accumulation_steps=2)},
            {"gradient_accumulation_steps": 3},
            "a part accumulates",
        ),
        ({"a": SGD(gradient_accumulation_steps=2)}, {"clipnorm": 1.0}, r"same number.*\[1, 2\]"),
    ],
)
def test_bad_arguments(parts, options, message):
    with pytest.raises(ValueError, match=message):
        Partition(parts, "sgd", **options)


@each_kind
@pytest.mark.parametrize("steps", [None, in_full(2, on=["tensorflow"])])
def test_one_clip_norm_spans_the_parts(kind, steps):
    weights = two_weights()
    parts = [cls(1.0, gradient_accumulation_steps=steps) for cls in (SGD, keras.optimizers.SGD)]
    optimizer = MovingAverage(kind(*parts, weights), global_clipnorm=0.01)
    apply = compiled_apply(optimizer, weights)
    for gradients in [[120.0, 160.0]] if steps is None else [[240.0, -80.0], [0.0, 400.0]]:
        apply([tensor([x]) for x in gradients])
    assert_close(weights, [[-0.006], [-0.008]], atol=1e-8)


@pytest.mark.parametrize("factor", [None, in_full(8.0)])
def test_one_accumulation_is_clipped_as_a_whole_and_stored_once(factor):
    weights = two_weights()
    options = {
        "gradient_accumulation_steps": 2,
        "global_clipnorm": 1.0,
        "loss_scale_factor": factor,
    }
    optimizer = Partition({"first": SGD(STAIRS)}, keras.optimizers.SGD(STAIRS), **options)
    apply, expected = compiled_apply(optimizer, weights), np.zeros(2)
    batches = np.random.default_rng(0).normal(size=(3, 2, 2)) * 3
    for rate, pair in zip([1.0, 0.5, 0.25], batches, strict=True):
        for gradients in pair:
            assert_close(weights, expected[:, None])
            apply([tensor([x * (factor or 1)]) for x in gradients])
        mean = pair.mean(0)
        expected = expected - rate * mean / max(np.linalg.norm(mean), 1)
    assert_close([*weights, optimizer.iterations], [*expected[:, None], 3])
    assert sum(v.shape == (1,) for v in optimizer.variables) == 2


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@each_kind
def test_a_part_without_gradients_keeps_time(kind):
    weights = two_weights()
    optimizer = MovingAverage(kind(keras.optimizers.SGD(STAIRS), SGD(STAIRS), weights))
    for gradients in ([None, 1.0], [1.0, None], [1.0, 1.0]):
        optimizer.apply([g and tensor([g]) for g in gradients], weights)
    assert_close([*weights, optimizer.iterations], [[-0.75], [-1.25], 3])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("cls", [SGD, keras.optimizers.SGD])
def test_a_variable_without_a_gradient_in_any_micro_batch_stays(cls):
    weights = [variable([1.0], "first"), variable([1.0], "second")]
    optimizer = Partition({"first": cls(1.0, weight_decay=0.5)}, SGD(1.0))
    optimizer.gradient_accumulation_steps = 2
    for _ in range(2):
        optimizer.apply([None, tensor([1.0])], weights)
    assert_identical(weights, [[1.0], [0.0]])


@each_kind
@pytest.mark.full("jax")
def test_accumulating_parts_count_real_updates_and_scale_together(kind):
    weights = two_weights()
    first = keras.optimizers.SGD(0.5, gradient_accumulation_steps=4)
    rest = SGD(keras.optimizers.schedules.CosineDecay(0.25, 8), gradient_accumulation_steps=4)
    optimizer = MovingAverage(kind(first, rest, weights), 0.5)
    for _ in range(16):
        optimizer.apply([tensor([1.0])] * 2, weights)
    assert int(optimizer.iterations) == 4
    assert_close(optimizer.averages()[:1], [[-0.5 * (4 - 1 + 0.5**4)]])
    optimizer.learning_rate = rates(optimizer)[0] / 2
    assert rates(optimizer, rest, first) == pytest.approx([0.0625, 0.0625, 0.25])


@each_kind
def test_the_parts_proportions_outlast_a_rate_of_zero_and_a_save(kind):
    def new():
        weights = two_weights()
        optimizer = MovingAverage(kind(keras.optimizers.SGD(STAIRS), SGD(0.25), weights))
        optimizer.build(weights)
        return optimizer, weights

    (optimizer, _), (loaded, weights), store = new(), new(), {}
    optimizer.learning_rate = 0.0
    optimizer.save_own_variables(store)
    with pytest.warns(TalwegWarning, match="to 0, in place of 0.25"):
        loaded.load_own_variables(store)
    loaded.learning_rate = 0.5
    compiled_apply(loaded, weights)([tensor([1.0])] * 2)
    assert_identical(weights, [[-2.0], [-0.5]])
    with pytest.raises(ValueError, match="a schedule is set on each part"):
        loaded.learning_rate = STAIRS


@each_kind
def test_one_finite_check_and_one_epoch_clock(kind):
    weights = two_weights()
    inner = kind(keras.optimizers.SGD(STAIRS), SGD(STAIRS), weights)
    optimizer = talweg.optimizers.SkipNonFinite(EpochClock(inner, steps_per_epoch=2))
    apply = compiled_apply(optimizer, weights)
    for first in (1.0, np.nan, 1.0, 1.0):
        apply([tensor([first]), tensor([1.0])])
    assert_identical([*weights, optimizer.skipped, optimizer.iterations], [[-2.5], [-2.5], 1, 3])


@pytest.mark.parametrize("names", cases(WRAPPER_NAMES, quick=["MovingAverage"]))
@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.full("tensorflow")
@pytest.mark.in_turn
def test_under_every_wrapper_it_equals_one_optimizer_and_keeps_the_fast_path(names, is_ours):
    options = {"gradient_accumulation_steps": 2} if is_ours else {}
    if is_ours:
        divided = Partition({"table": LazyAdam(0.1)}, Adam(0.1), **options)
    else:
        by_path = keras.optimizers.OptimizerMap(Adam(0.1), {".*table.*": LazyAdam(0.1)})
        divided = keras.optimizers.MultiOptimizer(by_path)
    rows = 40 if names in ("Lookahead", "LatestAverage") else LARGE
    models = [small_model(wrap(names, o), rows=rows) for o in (divided, LazyAdam(0.1, **options))]
    for model in models:
        model.optimizer.global_clipnorm = 0.5
    assert_close(*(fit(model) for model in models), atol=1e-5)
    assert models[0].optimizer.tables() == [models[0].get_layer("table").embeddings]


@pytest.mark.full("tensorflow", "jax")
def test_callbacks_find_what_is_within_the_parts():
    def parts():
        return [MovingAverage(EpochClock(Adam(STAIRS, lazy=lazy)), 0.5) for lazy in (True, False)]

    table, rest = parts()
    models = small_model(Partition({"table": table}, rest)), small_model(parts()[0])
    callbacks = [UseAverages(), AdvanceEpoch()]
    assert_close(*(fit(model, epochs=3, callbacks=callbacks) for model in models), atol=1e-5)
    assert (table.swapped, rest.swapped) == (True, True)


@pytest.mark.parametrize("is_ours", [True, in_full(False)])
@pytest.mark.full("tensorflow")
def test_a_saved_model_trains_on_and_holds_each_slot_once(is_ours, tmp_path):
    model = small_model("sgd")
    table, rest = LazyAdam(0.1), keras.optimizers.Adam(STAIRS)
    if is_ours:
        options = {"gradient_accumulation_steps": 4}
        divided = Partition([(model.get_layer("table"), table)], rest, **options)
    else:
        by_path = keras.optimizers.OptimizerMap(rest, {".*table.*": table})
        divided = keras.optimizers.MultiOptimizer(by_path)
    model.compile(MovingAverage(divided, global_clipnorm=0.5), "mse")
    fit(model)
    model.optimizer.learning_rate = 0.125
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_identical(fit(loaded, seed=2), fit(model, seed=2))
    import h5py

    shapes = []
    with h5py.File(tmp_path / "model.weights.h5") as file:
        file.visititems(lambda _, item: shapes.append(getattr(item, "shape", None)))
    assert shapes.count((40, 4)) == 4 + is_ours  # weight, two moments, average; the accumulator


def test_a_config_of_an_unbuilt_partition_finds_its_layers_again():
    model = small_model("sgd")
    shared = SGD(1.0)
    optimizer = Partition([(model.get_layer("head").bias, shared), ("table", shared)], SGD(0.0))
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    before = snapshot(weights := small_model("sgd").weights)
    copy.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    assert_close(weights, [before[0] - 1, before[1], before[2] - 1])
    assert copy.parts[0] is copy.parts[1]


def test_from_a_config_file():
    factory = talweg.config.load(
        """
        optimizer:
          type: partition
          partition:
            parts: {first: {type: sgd}}
            rate_scales: {first: 10}
            default: {type: keras_sgd}
            global_clipnorm: 5
        learning_rate: {type: stepwise, stepwise: {boundaries: [0], values: [0.1, 0.01]}}
        """
    )
    weights, optimizer = two_weights(), factory.build_optimizer()
    for _ in range(2):
        optimizer.apply([tensor([30.0]), tensor([40.0])], weights)
    assert_close(weights, [[-3.3], [-0.44]])
    with pytest.raises(talweg.config.ConfigError, match=r"partition\.rate_scales: .*'frist'"):
        talweg.config.load(factory, overrides="optimizer.partition.rate_scales.frist=2")


@pytest.mark.full("tensorflow", "jax")
def test_the_range_test_keeps_the_parts_proportions():
    def losses(optimizer):
        model = small_model(optimizer)
        keras.utils.set_random_seed(0)
        return talweg.find_learning_rate(model, data(), 1e-3, 0.3, 12, 24, verbose=0).losses

    def by_hand(rate):
        return Partition({"table": SGD(rate * 4)}, keras.optimizers.SGD(rate), clipvalue=0.2)

    model, expected = small_model(by_hand(1.0)), []
    for rate in np.geomspace(1e-3, 0.3, 12):
        model.optimizer.parts[0].learning_rate = rate * 4
        model.optimizer.default.learning_rate = rate
        expected.append(model.train_on_batch(*data()))
    assert_close(losses(MovingAverage(by_hand(0.01))), expected, atol=1e-5)
