"""Weights in half precision: stochastic rounding, on every path."""

import re

import keras
import numpy as np
import pytest

import talweg
from support.arrays import ON_CPU, assert_identical, compiled_apply, snapshot, tensor, variable
from support.catalogue import cases, in_full
from support.raw_kernels import HAS_KERNELS
from talweg import Rows
from talweg.optimizers import SGD, Adagrad, AdamW, LazyAdam, MovingAverage

QUICKEST = "kernel" if HAS_KERNELS and ON_CPU else "rows"
pytestmark = pytest.mark.filterwarnings("ignore::talweg.SlowPathWarning")


def paths(optimizer):
    return {each.path for each in optimizer.table_paths()}


def as_floats(variables):
    values = snapshot(variables)
    return [(x.view("bfloat16") if x.dtype == "int16" else x).astype("float64") for x in values]


@pytest.mark.parametrize(
    ("dtype", "lazy", "rate"),
    [
        ("bfloat16", True, 1e-3),
        in_full("bfloat16", False, 1e-3),
        in_full("float16", True, 1e-4),
        in_full("float16", False, 1e-4),
    ],
)
@pytest.mark.stack
def test_updates_below_half_a_digit_add_up(dtype, lazy, rate):
    table, optimizer = variable(np.full((40, 19), 0.75), dtype=dtype), AdamW(rate, 0.0, lazy=lazy)
    apply = compiled_apply(optimizer, [table], xla=False)
    for _ in range(200):
        apply([Rows(tensor(np.arange(40), "int32"), tensor(np.ones((40, 19))))])
    (moved,) = (0.75 - x for x in as_floats([table]))
    assert moved.mean() == pytest.approx(200 * rate, rel=0.02)
    # Each entry takes 200 draws of its own, which each move it by one digit or none.
    digit = 2.0**-8 if dtype == "bfloat16" else 2.0**-11
    assert moved.std() == pytest.approx((200 * rate * (digit - rate)) ** 0.5, rel=0.25)
    assert max(moved.mean(axis).std() for axis in (0, 1)) < 0.4 * moved.std()


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [("bfloat16", "bfloat16"), in_full("bfloat16", None), in_full("float32", "bfloat16")],
)
@pytest.mark.stack
def test_every_path_rounds_alike_bit_for_bit(dtype, state_dtype):
    """With these numbers float32 is exact, so that only the rounding could differ."""
    shapes, outcomes = [(70_000, 3), (9, 21), (6,), (5, 2, 4)], []
    for form in ("auto", False, "dense"):
        generator = np.random.default_rng(0)
        tables = [variable(generator.integers(-8, 8, shape), dtype=dtype) for shape in shapes]
        optimizer = SGD(0.5, 0.5, lazy=True, state_dtype=state_dtype, jit_compile=form and "auto")
        optimizer.build(tables)
        optimizer.iterations.assign(2**24 + 1)  # beyond what float32 counts
        apply = compiled_apply(optimizer, tables, xla=False)
        for _ in range(3):
            gradients = []
            for shape in shapes:
                ids = shape[0] - 1 - generator.permutation(5)[:4]
                values = (2 * generator.integers(-999, 999, (4, *shape[1:])) + 1) / 512
                whole = np.zeros(shape)
                whole[ids] = values
                rows = Rows(tensor(ids, "int32"), tensor(values))
                gradients.append(tensor(whole) if form == "dense" else rows)
            apply(gradients)
        assert ("kernel" in paths(optimizer)) == (form == "auto" and QUICKEST == "kernel")
        outcomes.append(as_floats(tables + optimizer.variables))
    assert_identical(outcomes[0], outcomes[1])
    assert_identical(outcomes[0], outcomes[2])


@pytest.mark.parametrize("dtype", ["bfloat16", in_full("float32")])
def test_dense_weights_round_alike_with_and_without_a_kernel(dtype):
    shapes, outcomes = [(9, 21), (6,), (5, 2, 4), ()], []
    for jit_compile in ("auto", False):
        generator = np.random.default_rng(0)
        weights = [variable(np.ones(shape), f"w{len(shape)}", dtype) for shape in shapes]
        optimizer = SGD(0.5, 0.5, state_dtype="bfloat16", jit_compile=jit_compile)
        apply = compiled_apply(optimizer, weights, xla=False)
        for share in (1, 0, 1):  # without a gradient, the momentum still moves them
            apply([tensor(share * generator.integers(-999, 999, s) / 512) for s in shapes])
        outcomes.append(as_floats(weights + optimizer.variables))
    assert_identical(*outcomes)


@pytest.mark.backend("jax")
@pytest.mark.stack
def test_jax_looks_up_the_bits_and_copies_no_table():
    import jax

    layer = talweg.layers.SparseEmbedding(5000, 4, dtype="bfloat16")
    layer.build(None)
    table, ids = layer.embeddings.value, tensor([7, -1, 7, 5000], "int32")

    def outputs(look_up, table):
        rows, backward = jax.vjp(look_up, table)
        return rows.astype("float32"), backward(rows)[0].astype("float32")

    def look_up(table):
        return layer.stateless_call([table], [], ids)[0]

    ours = jax.jit(lambda table: outputs(look_up, table))(table)
    for actual, expected in zip(
        ours, outputs(lambda t: jax.numpy.take(t, ids, 0), table), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    entry = jax.jit(look_up).lower(table).compile().as_text().partition("ENTRY")[2]
    assert set(re.findall(r"= \w+\[5000,4\]\S* ([\w-]+)\(", entry)) <= {"parameter", "bitcast"}


def test_nan_and_infinity_stay_what_they_are():
    table, optimizer = variable(np.ones((300, 3)), dtype="bfloat16"), SGD(1.0, lazy=True)
    all_ones = np.array(0x7FFFFFFF, "int32").view("float32")
    values = np.tile(np.array([all_ones, np.inf, -np.inf], "float32"), (300, 1))
    apply = compiled_apply(optimizer, [table], xla=False)
    apply([Rows(tensor(np.arange(300), "int32"), tensor(values))])
    np.testing.assert_array_equal(as_floats([table])[0], -values.astype("float64"))


HALF = {"lazy": True, "state_dtype": "bfloat16"}
OPTIMIZERS = {
    "averaged": lambda **o: MovingAverage(
        AdamW(0.01, 0.1, catch_up=True, groups=[talweg.groups.Group("small", 0.5)], **HALF, **o),
        average_decay=0.9,
        **o,
    ),
    "accumulated": lambda **o: LazyAdam(0.01, gradient_accumulation_steps=2, **HALF, **o),
    "rowwise": lambda **o: Adagrad(0.05, 0.0, rowwise=True, global_clipnorm=1.0, **HALF, **o),
}


def compiled_model(optimizer, dtype):
    ids = keras.Input((), dtype="int32")
    start = keras.initializers.Constant(0.5)
    large = keras.layers.Embedding(1000, 9, start, dtype=dtype, name="large")(ids)
    small = talweg.layers.SparseEmbedding(7, 9, start, name="small")(ids % 7)
    model = keras.Model(ids, keras.ops.sum(keras.ops.cast(large, "float32") * small, axis=1))
    model.compile(optimizer, "mse", jit_compile=keras.backend.backend() == "jax")
    return model


@pytest.mark.parametrize("make", cases(OPTIMIZERS, ["averaged"]))
@pytest.mark.full("tensorflow")
@pytest.mark.in_turn
def test_under_fit_it_stays_on_the_kernel_follows_float32_and_resumes(make, tmp_path):
    ids = np.random.default_rng(0).integers(0, 30, 320, "int32")

    def train(model):
        model.fit(ids, np.sin(ids), 16, shuffle=False, verbose=0)
        return as_floats(model.weights + model.optimizer.variables)

    model, wide = compiled_model(make(), "bfloat16"), compiled_model(make(), "float32")
    ours, exact = train(model)[0], train(wide)[0]
    assert paths(model.optimizer) == {QUICKEST}
    assert np.abs(ours - exact).mean() < 0.1 * np.abs(exact - 0.5).mean()
    saver = talweg.checkpoints.ModelSaver(tmp_path)
    saver.save_latest(model, 1)
    resumed = compiled_model(make(), "bfloat16")
    saver.resume(resumed)
    assert_identical(train(resumed), train(model))


def test_averages_of_a_half_size_table_are_those_of_the_plain_path():
    outcomes = []
    for jit_compile in ("auto", False):
        tables = [variable(np.ones((5, 11)), dtype=dtype) for dtype in ("bfloat16", "float32")]
        optimizer = MovingAverage(SGD(0.25, lazy=True), 0.5, jit_compile=jit_compile)
        apply = compiled_apply(optimizer, tables, xla=False)
        for row in (0, 1, 1, 0):
            apply([Rows(tensor([row], "int32"), tensor(np.arange(11)[None]))] * 2)
        averages = [v for v in optimizer.variables if v.name.endswith("average")]
        outcomes += as_floats(averages)
    assert len(outcomes) == 4
    assert outcomes[0][0, 4] == 0.125  # the weight was 0 for three steps, at a decay of a half
    assert_identical(outcomes[1:], outcomes[:1] * 3)
