"""NaN-safe reductions against NumPy and finite differences."""

import keras
import numpy as np
import pytest
from numpy import inf, nan

from support.arrays import assert_close, assert_identical, gradients_of, tensor, to_numpy
from support.catalogue import in_full
from talweg.layers import NanLinearCombination, ReduceNanMean, ReduceNanSum
from talweg.nan import linear_combination, reduce_nanmean, reduce_nansum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on empty slices
CUBE = np.random.default_rng(0).normal(size=(3, 3, 3))
CUBE[0, 0, 1], CUBE[2, 1, 0], CUBE[1] = inf, -inf, nan
PRESENT = np.isfinite(CUBE)
AXES = [0, -1, (1, 0), [0, 2], (), np.int64(1)]


def same(actual, expected, rtol=1e-5):
    assert tuple(actual.shape) == np.shape(expected)
    np.testing.assert_allclose(to_numpy(actual), expected, rtol, atol=1e-6)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, (-2, -1), *map(in_full, AXES)], ids=str)
def test_values_and_gradients_for_any_axis(axis, keepdims):
    axes, gappy = tuple(axis) if isinstance(axis, list) else axis, np.where(PRESENT, CUBE, nan)
    same(reduce_nanmean(tensor(CUBE), axis, keepdims), np.nanmean(gappy, axes, keepdims=keepdims))
    sums = np.nansum(gappy * [1, 2, 3], axes, keepdims=keepdims)
    expected = np.where(PRESENT.any(axes, keepdims=keepdims), sums, 7)
    same(reduce_nansum(tensor(CUBE), [1, 2, 3], axis, 7, keepdims), expected)
    gradient = gradients_of(
        lambda x: keras.ops.sum(reduce_nanmean(x, axis, keepdims)), tensor(CUBE)
    )
    assert_close(gradient, [np.where(PRESENT, 1 / PRESENT.sum(axes, keepdims=True), 0)])


def test_a_weighted_sum():
    x, weight = tensor([1, nan, 1, 5]), tensor([2, 3, 4, inf])
    assert_identical([reduce_nansum(x, weight)], [6])
    assert_identical(gradients_of(reduce_nansum, x, weight), [[2, 0, 4, 0], [1, 0, 1, 0]])
    same(reduce_nansum([nan, inf]), nan)
    same(reduce_nansum(np.zeros((2, 0)), axis=1, default=0), [0, 0])


def test_a_linear_combination_broadcasts():
    result = linear_combination([[0.25], [nan]], [4, inf, 4], np.array([8, 8, 0]))
    same(result, [[5, nan, 3], [nan, nan, nan]])


@pytest.mark.parametrize("dtype", ["float32", *map(in_full, ["float16", "bfloat16", "float64"])])
def test_a_nan_from_upstream_stops_at_the_gaps(dtype, request):
    if dtype == "float64":
        request.getfixturevalue("float64")

    def loss(x, first, second):
        result = linear_combination(x, first, second)
        assert keras.backend.standardize_dtype(result.dtype) == dtype
        return reduce_nanmean((result - 1) ** 2)

    inputs = [tensor(x, dtype) for x in ([0.5, 0.5, nan], [2, nan, 1], 4)]
    assert_identical(gradients_of(loss, *inputs), [[8, 0, 0], [2, 0, 0], 2])

    def of_empty_slices(x, weight):
        return reduce_nanmean(reduce_nansum(x, weight, 1) ** 2 + reduce_nanmean(x, 1) ** 2)

    x, weight = tensor([[nan, inf], [1, nan]], dtype), tensor([2, 3], dtype)
    assert_identical(gradients_of(of_empty_slices, x, weight), [[[0, 0], [10, 0]], [4, 0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_accumulates_in_float32(dtype):
    assert_identical([reduce_nanmean(tensor(np.full(70_000, 3.0), dtype))], [3])
    assert_identical([reduce_nansum(tensor([2**15, 2**15, 1, -(2**15), -(2**15)], dtype))], [1])


@pytest.mark.usefixtures("float64")
@pytest.mark.full("jax")
def test_first_and_second_derivatives_by_finite_differences():
    def loss(x, w):
        return reduce_nanmean(
            reduce_nansum(linear_combination(w, x, 2.0), w, axis=1) ** 2 * reduce_nanmean(x, (1,))
        )

    generator = np.random.default_rng(1)
    point = [CUBE, generator.normal(size=3)]
    direction = [generator.normal(size=np.shape(x)) for x in point]

    def slope(*inputs):
        pairs = zip(gradients_of(loss, *inputs), direction, strict=True)
        return sum(keras.ops.sum(g * tensor(d, "float64")) for g, d in pairs)

    def at(step):
        return [tensor(x + step * d, "float64") for x, d in zip(point, direction, strict=True)]

    for function in (loss, slope):
        exact = sum(
            (to_numpy(g) * d).sum()
            for g, d in zip(gradients_of(function, *at(0)), direction, strict=True)
        )
        estimate = (to_numpy(function(*at(1e-5))) - to_numpy(function(*at(-1e-5)))) / 2e-5
        assert exact == pytest.approx(estimate, rel=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reduce_nanmean(CUBE, 3), r"shape \(3, 3, 3\). Received: axis=3"),
        (lambda: reduce_nanmean(CUBE, (0, -3)), r"repeats. Received: axis=\(0, -3\)"),
        (lambda: reduce_nansum(CUBE, axis=0.5), "axis=0.5"),
        (lambda: reduce_nansum(CUBE, [1, 2]), r"x of shape \(3, 3, 3\), weight of shape \(2,\)"),
        (lambda: linear_combination([1, 2], [1, 2, 3], 1), r"val_1 of shape \(3,\)"),
    ],
)
def test_a_bad_axis_or_shape_is_quoted(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(("as_layers", "jit_compile"), [(False, False), (True, True)])
@pytest.mark.full("jax", "torch")
def test_in_a_model_with_an_unknown_batch_size(as_layers, jit_compile, tmp_path):
    gappy, plain = keras.Input((3, 3)), keras.Input((1,))
    share = keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer="ones")(plain)
    if as_layers:
        sums = ReduceNanSum(np.array([1, 2, 3]), axis=-1)(gappy)
        output = ReduceNanMean((-1,))(NanLinearCombination()(share, sums, ReduceNanMean(1)(gappy)))
    else:
        sums = reduce_nansum(gappy, np.array([1, 2, 3]), -1)
        output = reduce_nanmean(linear_combination(share, sums, reduce_nanmean(gappy, 1)), -1)
    assert output.shape == (None,)
    keras.Model([gappy, plain], output).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y, jit_compile=jit_compile)
    x = np.array([[[1, nan, 1], [nan] * 3, [3, 1, 1]]] * 3, "float32")
    model.fit([x, np.zeros((3, 1))], np.zeros(3), batch_size=2, verbose=0)
    # The sums are (4, gap, 8), and the means (2, 1, 1), so each step adds 4.5.
    assert_close(model.weights, [[[0]], [10]])
