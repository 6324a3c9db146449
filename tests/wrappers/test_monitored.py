"""What `Monitored` records, against NumPy."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    ON_CPU,
    assert_close,
    assert_identical,
    compiled_apply,
    dense,
    native_sparse,
    tensor,
    variable,
)
from support.catalogue import cases, in_full, wrap
from support.models import data, fit, small_model
from talweg import Rows, TalwegWarning
from talweg.engine.update import dense as dense_updates
from talweg.optimizers import (
    SGD,
    Adam,
    EpochClock,
    LazyAdam,
    Monitored,
    Partition,
    RectifiedAdam,
    SkipNonFinite,
    Transformed,
)
from talweg.wrappers.nesting import find

HALVING = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)


def new_variables():
    return [variable(np.ones((6, 2))), variable(np.ones(3), "bias")]


def batch(seed, times=1.0):
    """With repeated ids. Returns the gradients, and their dense values as one vector."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, 4, 5)
    values, bias = generator.normal(size=(5, 2)), generator.normal(size=3)
    given = [Rows(tensor(ids, "int32"), tensor(values * times)), tensor(bias * times)]
    return given, np.append(dense(ids, values, 6), bias)


def reading(optimizer, name):
    return find(optimizer, Monitored).readings()[name]


def in_parts(lazy=True, steps_of_parts=None, **options):
    each = {"gradient_accumulation_steps": steps_of_parts}
    return Partition(
        {"embeddings": Adam(lazy=lazy, **each)}, keras.optimizers.SGD(**each), **options
    )


INNER = {
    "lazy": lambda **options: LazyAdam(global_clipnorm=0.1, **options),
    "dense": lambda **options: Adam(clipvalue=0.1, **options),
    "keras": lambda **options: keras.optimizers.Adam(clipnorm=0.1, **options),
    "partition": lambda **options: in_parts(global_clipnorm=0.1, **options),
    "parts": lambda gradient_accumulation_steps, **options: in_parts(
        steps_of_parts=gradient_accumulation_steps, **options
    ),
}


@pytest.mark.in_turn
@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("make", cases(INNER, quick={"lazy"}))
def test_the_norm_is_that_of_the_update_before_clipping(make, steps, monkeypatch):
    monkeypatch.setattr(talweg.engine.chain.accumulation, "is_large", lambda _: True)
    optimizer, plain = (make(gradient_accumulation_steps=steps, loss_scale_factor=8) for _ in "ab")
    optimizer, weights, plain_weights = Monitored(optimizer), new_variables(), new_variables()
    apply = compiled_apply(optimizer, weights, xla=False)
    apply_plain = compiled_apply(wrap("EpochClock", plain), plain_weights, xla=False)
    pending, expected = [], 0.0
    for seed in range(7):
        given, whole = batch(seed, times=8)
        apply(given), apply_plain(given), pending.append(whole)
        if len(pending) == (steps or 1):
            pending, expected = [], np.linalg.norm(np.mean(pending, 0))
        assert_close([reading(optimizer, "gradient_norm")], [expected])
        if optimizer.tables():
            assert reading(optimizer, "touched_rows") == whole[:12].reshape(6, 2).any(1).sum()
    assert_close(weights, plain_weights)


@pytest.mark.full
@pytest.mark.parametrize("names", ["Monitored-SkipNonFinite", "SkipNonFinite-Monitored"])
def test_a_skipped_micro_batch_is_not_in_the_norm(names):
    optimizer = wrap(names, LazyAdam(gradient_accumulation_steps=2))
    apply = compiled_apply(optimizer, new_variables())
    for seed, times in enumerate([1, np.nan, 1]):
        apply(batch(seed, times)[0])
    expected = np.linalg.norm(batch(0)[1] + batch(2)[1]) / 2
    assert_close([reading(optimizer, "gradient_norm")], [expected])


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: Transformed(SGD(gradient_accumulation_steps=2), [list]), "inside that"),
        (lambda: Partition({"bias": SGD(gradient_accumulation_steps=2)}, SGD()), "`Partition`"),
    ],
)
def test_without_one_sum_it_warns_and_takes_each_micro_batch(make, cure):
    optimizer, (given, whole) = Monitored(make()), batch(0)
    with pytest.warns(TalwegWarning, match=f"norms of the micro-batches.*{cure}"):
        optimizer.apply(given, new_variables())
    assert_close([reading(optimizer, "gradient_norm")], [np.linalg.norm(whole)])


@pytest.mark.backend("tensorflow", "torch")
def test_repeated_ids_are_summed_for_keras_s_optimizers_too():
    optimizer = Monitored(keras.optimizers.SGD())
    optimizer.apply([native_sparse([1, 1], [[1.0, 4.0], [2.0, 0.0]], 6)], new_variables()[:1])
    assert reading(optimizer, "gradient_norm") == 5


@pytest.mark.parametrize("steps", [None, in_full(2)])
def test_a_finite_gradient_does_not_overflow(steps):
    optimizer, weights = (
        Monitored(SGD(lazy=True, gradient_accumulation_steps=steps)),
        new_variables(),
    )
    for _ in range(2):
        optimizer.apply([Rows([0], [[3e30, 0]]), tensor([0, 4e30, 0])], weights)
    assert_close([reading(optimizer, "gradient_norm")], [5e30])


def test_large_half_precision_and_overwritten_weights():
    values = np.random.default_rng(0).uniform(200, 300, 2**22).astype("float16")
    weights = [variable(np.zeros(2**22), "kernel", "float16"), variable(1.0, "scale")]
    weights[1].overwrite_with_gradient = True
    optimizer = Monitored(SGD(0.0, jit_compile=False))
    optimizer.apply([tensor(values, "float16"), tensor(1e9)], weights)
    assert_close([reading(optimizer, "gradient_norm")], [np.linalg.norm(values.astype(float))])


@pytest.mark.usefixtures("float64")
def test_double_precision():
    optimizer = Monitored(SGD(0.1))
    optimizer.apply([tensor([3e200, 4e200], "float64")], [variable([0, 0], "bias", "float64")])
    assert optimizer.readings() == pytest.approx(
        {"learning_rate": 0.1, "gradient_norm": 5e200}, rel=1e-14
    )


RATES = {
    "schedule": (lambda: Monitored(SGD(HALVING)), [0.5, 0.25, 0.125]),
    "keras": (lambda: Monitored(keras.optimizers.SGD(HALVING)), [0.5, 0.25, 0.125]),
    "clock above": (lambda: EpochClock(Monitored(SGD(HALVING)), 2), [0.5, 0.5, 0.25]),
    "clock beneath": (lambda: Monitored(EpochClock(SGD(HALVING), 2)), [0.5, 0.5, 0.25]),
    "partition": (lambda: Monitored(Partition({"emb": SGD(9)}, SGD(HALVING))), [0.5, 0.25, 0.125]),
    "legacy": (
        lambda: Monitored(talweg.optimizers.legacy.LegacySGD(0.5, decay=1)),
        [0.5, 0.25, 1 / 6],
    ),
}


@pytest.mark.parametrize("case", cases(RATES, quick={"clock above"}))
def test_the_rate_is_the_one_that_moved_the_weight(case):
    (make, expected), weights = case, new_variables()
    apply = compiled_apply(optimizer := make(), weights)
    for rate in expected:
        before = weights[1].numpy()[0]
        apply([tensor(np.ones((6, 2))), tensor(np.ones(3))])
        assert_close(
            [reading(optimizer, "learning_rate"), before - weights[1].numpy()[0]], [rate] * 2
        )


def test_the_rate_has_its_scale_and_a_rule_s_own_warm_up():
    optimizer = Monitored(RectifiedAdam(HALVING, total_steps=8, warmup_proportion=0.5))
    optimizer.learning_rate = 2.0
    optimizer.apply(batch(0)[0], new_variables())
    assert reading(optimizer, "learning_rate") == 2 / 4


def test_there_is_nothing_to_read_before_a_step():
    with pytest.raises(ValueError, match="recorded nothing yet"):
        Monitored("sgd").readings()


@pytest.mark.full
@pytest.mark.parametrize("names", ["MovingAverage-Monitored", "Monitored-MovingAverage"])
def test_kernels_and_the_shared_pass_stay(names, monkeypatch):
    shared, run_fused = [], dense_updates.run_fused

    def spy(updates, numbers, averages, *rest):
        shared.append(averages is not None)
        return run_fused(updates, numbers, averages, *rest)

    monkeypatch.setattr(dense_updates, "run_fused", spy)
    monitored, plain = (small_model(wrap(n, LazyAdam(0.1))) for n in (names, "MovingAverage"))
    assert_identical(fit(monitored), fit(plain))
    assert [each.path for each in monitored.optimizer.table_paths()] == [
        "kernel" if ON_CPU else "rows"
    ]
    assert set(shared) == {True}


@pytest.mark.backend("jax")
@pytest.mark.full
@pytest.mark.parametrize("steps", [None, 2])
def test_the_compiled_step_copies_no_table(steps):
    import jax

    def temporary_bytes(optimizer):
        model = small_model(optimizer, rows=250_000)
        fit(model, size=4)
        groups = model.trainable_variables, [], optimizer.variables, model.metrics_variables
        state = tuple([v.value for v in group] for group in groups)
        step = jax.jit(model.train_step, donate_argnums=0).lower(state, data(4))
        return step.compile().memory_analysis().temp_size_in_bytes

    plain, inner = (LazyAdam(gradient_accumulation_steps=steps) for _ in range(2))
    assert temporary_bytes(Monitored(inner)) < temporary_bytes(plain) + 100_000


@pytest.mark.full
def test_the_range_test_leaves_it_out():
    found = [
        talweg.find_learning_rate(small_model(optimizer), data(4), 0.01, 0.1, 4, verbose=0).losses
        for optimizer in (SkipNonFinite(Monitored(SGD())), SGD())
    ]
    assert_close(*found)


@pytest.mark.once
def test_a_config_switches_it_on():
    tree = {"optimizer": {"type": "sgd"}, "loss_scale": True}
    tree["learning_rate"] = {"type": "constant", "constant": {"learning_rate": 0.5}}
    optimizer = talweg.config.OptimizerFactory(tree | {"monitored": True}).build_optimizer()
    assert type(optimizer.inner_optimizer) is Monitored
