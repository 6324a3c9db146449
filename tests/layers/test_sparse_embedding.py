"""`SparseEmbedding` against the stock layer."""

import keras
import numpy as np
import pytest

from support.arrays import assert_close, assert_identical, snapshot
from support.catalogue import cases, in_full
from support.models import Fixed, data, fit, small_model
from talweg.layers import SparseEmbedding
from talweg.optimizers import LazyAdam

KERAS_OPTIMIZERS = [
    name
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type)
    and issubclass(cls, keras.optimizers.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


def both(*arguments, **keywords):
    return [
        cls(*arguments, embeddings_initializer=Fixed(), name="table", **keywords)
        for cls in (SparseEmbedding, keras.layers.Embedding)
    ]


@pytest.mark.parametrize("ids", [3, [0, -1], [[[1, 0], [4, 4]]], [1.0, 2.0], np.zeros((0, 2), int)])
@pytest.mark.parametrize("keywords", [{}, {"dtype": "mixed_float16"}, {"lora_rank": 2}], ids=str)
def test_outputs_masks_and_configs(ids, keywords):
    ours, stock = both(5, 3, mask_zero=True, **keywords)
    ids = keras.ops.convert_to_tensor(np.array(ids))
    assert_identical([ours(ids), ours.compute_mask(ids)], [stock(ids), stock.compute_mask(ids)])
    assert ours(ids).dtype == stock(ids).dtype
    assert ours.get_config() == stock.get_config()


def test_quantized():
    layers = both(5, 4)
    for layer in layers:
        layer.build()
        layer.quantize("int8")
    assert_identical([layers[0](np.array([1, 4]))], [layers[1](np.array([1, 4]))])


def test_the_mask_reaches_the_next_layer():
    layer = both(5, 3, mask_zero=True)[0]
    model = keras.Sequential([layer, keras.layers.GlobalAveragePooling1D()])
    assert_close(model(np.array([[2, 0, 0]])), layer.embeddings.numpy()[2:3])


@pytest.mark.backend("tensorflow")
def test_ragged_and_sparse_ids():
    import tensorflow as tf

    ours, stock = both(5, 3)
    ragged = tf.ragged.constant([[1, -1], [3]])
    assert ours(ragged).to_list() == stock(ragged).to_list()
    assert_identical([ours(ragged.to_sparse())], [stock(ragged.to_sparse())])


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras"])
def test_weight_files_go_both_ways(suffix, tmp_path):
    layers = (SparseEmbedding, keras.layers.Embedding)
    for source, target in (layers, layers[::-1]):
        trained, path = small_model("sgd", source), tmp_path / f"model{suffix}"
        expected = fit(trained)
        trained.save(path) if suffix == ".keras" else trained.save_weights(path)
        model = small_model("sgd", target)
        model.load_weights(path)
        assert_identical(model.weights, expected)


def test_saving_and_cloning_keep_the_class(tmp_path):
    model = keras.Sequential([keras.Input((2,)), SparseEmbedding(5, 3)])
    model.save(tmp_path / "model.keras")
    copies = [
        keras.saving.load_model(tmp_path / "model.keras").layers[0],
        keras.models.clone_model(model).layers[0],
        keras.models.model_from_json(model.to_json()).layers[0],
        keras.layers.deserialize(keras.layers.serialize(model.layers[0])),
    ]
    assert {type(layer) for layer in copies} == {SparseEmbedding}
    stock = keras.layers.serialize(keras.layers.Embedding(5, 3))
    assert type(keras.layers.deserialize(stock)) is keras.layers.Embedding


@pytest.mark.parametrize("name", cases(KERAS_OPTIMIZERS, quick=["RMSprop"]))
@pytest.mark.in_turn
def test_trains_like_the_stock_layer_with_each_keras_optimizer(name):
    def train(layer):
        return fit(small_model(getattr(keras.optimizers, name)(clipnorm=1.0), layer), size=12)

    assert_close(train(SparseEmbedding), train(keras.layers.Embedding))


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", [False, in_full(True)])
@pytest.mark.full("tensorflow", "jax")
def test_changing_to_a_keras_optimizer_after_a_lazy_one(jit_compile):
    def train(layer, jit_compile):
        model = small_model(LazyAdam(0.1), layer)
        fit(model)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop())
        model.compile(optimizer, "mse", jit_compile=jit_compile)
        return fit(model)

    assert_close(train(SparseEmbedding, jit_compile), train(keras.layers.Embedding, "auto"))


@pytest.mark.cpu  # on a GPU, torch's own assertion ends the process's use of the device
@pytest.mark.parametrize("stray", [40, -41])
def test_an_id_out_of_range_corrupts_no_row(stray):
    """TensorFlow and torch raise; JAX looks up NaN, and gives the id no gradient."""
    model = keras.Sequential([keras.Input((), dtype="int32"), both(40, 2)[0]])
    model.compile(LazyAdam(0.1), "mse")
    before = snapshot(model.weights)[0]
    try:
        loss = model.train_on_batch(np.array([5, stray]), np.ones((2, 2)))
    except Exception as error:
        reported = "index" in str(error).lower() or "indices" in str(error)
    else:
        reported = np.isnan(loss)
    assert reported
    assert_identical([np.delete(snapshot(model.weights)[0], 5, 0)], [np.delete(before, 5, 0)])


@pytest.mark.parametrize(
    ("dtype", "rows"), [("bfloat16", 257), ("float16", 2049), ("float32", 2**24 + 1)]
)
def test_float_ids_must_tell_all_rows_apart(dtype, rows):
    last = keras.ops.convert_to_tensor([rows - 1.0], dtype)
    assert_identical([SparseEmbedding(rows, 1, "ones")(last)], [[[1]]])
    with pytest.raises(ValueError, match=f"keras.Input.*Received: dtype={dtype}"):
        SparseEmbedding(rows + 1, 1, "ones")(last)


@pytest.mark.usefixtures("mixed_float16")
def test_under_mixed_precision_a_model_needs_an_integer_input():
    def trained(*first_layers):
        model = keras.Sequential([*first_layers, SparseEmbedding(5000, 1, "zeros")])
        model.compile(LazyAdam(0.1), "mse", auto_scale_loss=False)
        model.fit(np.array([4097]), np.ones((1, 1)), verbose=0)
        return np.flatnonzero(model.get_weights()[0]).tolist()

    assert trained(keras.Input((), dtype="int32")) == [4097]
    with pytest.raises(ValueError, match="must be integers"):
        trained()


def test_a_frozen_table_stays_and_predicts():
    model = small_model("sgd")
    model.get_layer("table").trainable = False
    model.compile(keras.optimizers.SGD(), "mse")
    before = snapshot(model.weights)
    assert_identical(fit(model)[:1], before[:1])
    assert model.predict(data()[0], verbose=0).shape == (24, 1)


@pytest.mark.cpu
@pytest.mark.backend("torch", "tensorflow")
@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_an_id_beyond_32_bits_is_not_that_of_another_row(dtype, trainable):
    layer = SparseEmbedding(6, 2, trainable=trainable)
    if (dtype, keras.backend.backend()) == ("uint64", "torch"):
        dtype = "int64"  # Keras has no such tensors on torch
    ids = keras.ops.convert_to_tensor(np.array([2**32 + 3], dtype), dtype)
    with pytest.raises(Exception, match=r"index out of range|is not in \[0, 6\)"):
        layer(ids)
