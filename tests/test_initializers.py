import keras
import numpy as np
import pytest
from keras import initializers, ops

from support.catalogue import in_full
from talweg._core import memory
from talweg.initializers import InChunks

SHAPE = (5003, 8)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("talweg.initializers._ENTRIES_AT_ONCE", 4000)
    monkeypatch.setattr(memory, "FEWEST_ENTRIES", 4000)


def drawn(initializer, dtype="float32"):
    return ops.convert_to_numpy(ops.cast(initializer(SHAPE, dtype), "float32"))


@pytest.mark.stack
@pytest.mark.parametrize(
    "name", ["uniform", "glorot_uniform", in_full("he_normal"), in_full("truncated_normal")]
)
def test_the_distribution_stays_and_no_row_repeats(name):
    values, whole = drawn(InChunks(name)), drawn(initializers.get(name))
    assert len(np.unique(values, axis=0)) == SHAPE[0]
    assert values.std() == pytest.approx(whole.std(), rel=0.03)
    assert np.quantile(values, 0.99) == pytest.approx(np.quantile(whole, 0.99), rel=0.03)


def test_a_seed_fixes_the_values_also_after_a_round_trip():
    first, other = (InChunks(initializers.RandomNormal(seed=seed)) for seed in (1, 2))
    copy = initializers.deserialize(initializers.serialize(first))
    np.testing.assert_array_equal(drawn(first), drawn(copy))
    assert not np.array_equal(drawn(first), drawn(other))


def test_a_layer_that_is_built_by_its_first_step_trains():
    layer = keras.layers.Embedding(*SHAPE, InChunks("ones"), dtype="bfloat16")
    model = keras.Sequential([layer])
    model.compile(keras.optimizers.SGD(4.0), "mse")
    model.fit(np.array([4096]), np.zeros((1, 8)), verbose=0)
    assert layer.get_weights()[0].astype("float32").sum() == 8 * (SHAPE[0] - 1)


@pytest.mark.parametrize("given", ["orthogonal", None, initializers.Constant(np.ones(SHAPE))])
def test_one_that_needs_the_whole_shape_is_refused(given):
    with pytest.raises(ValueError, match="each entry by itself"):
        InChunks(given)


def test_a_function_that_would_repeat_its_chunk_is_refused():
    with pytest.raises(ValueError, match="would repeat rows"):
        drawn(InChunks(lambda shape, dtype: keras.random.normal(shape, seed=1)))
