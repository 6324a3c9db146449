"""Whatever Keras can save goes on from a checkpoint as an unbroken run does."""

import keras
import numpy as np
import pytest
from keras import layers

from support.arrays import assert_identical
from support.catalogue import cases
from talweg.checkpoints import ModelSaver
from talweg.optimizers import Adam

X = np.random.default_rng(0).normal(size=(8, 4, 8)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", "int64", trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return x * keras.ops.cast(self.calls, x.dtype)


def adapted(make, mode=None, rank=2):
    def change(layer):
        if mode:
            layer.quantize(mode)
        if rank:
            layer.enable_lora(rank)

    return make, change


def plain(make):
    return make, lambda layer: None


def bare_dense():
    return layers.Dense(8, use_bias=False)


def einsum():
    return layers.EinsumDense("abc,cd->abd", (4, 8))


LAYERS = {
    "int8 with LoRA": adapted(bare_dense, "int8"),
    "int4 with LoRA": adapted(bare_dense, "int4"),
    "int8 einsum with LoRA": adapted(einsum, "int8"),
    "float8": adapted(bare_dense, "float8", rank=0),
    "einsum with LoRA": adapted(einsum),
    "convolution with LoRA": adapted(lambda: layers.Conv1D(3, 2, use_bias=False)),
    "int64": plain(Counting),
    "stateful": plain(lambda: layers.LSTM(3, stateful=True, unroll=True)),
    "two stateful": plain(lambda: layers.Bidirectional(layers.GRU(2, stateful=True, unroll=True))),
    "float16": plain(lambda: layers.Dense(3, dtype="float16")),
    "statistics": plain(lambda: layers.BatchNormalization(momentum=0.5)),
    "spectral norm": plain(lambda: layers.SpectralNormalization(layers.Dense(3))),
    "noise": plain(lambda: layers.GaussianNoise(0.5)),
}


@pytest.mark.in_turn
@pytest.mark.filterwarnings("ignore:.*int64")
@pytest.mark.parametrize("case", cases(LAYERS, ["int8 with LoRA", "int64", "stateful"]))
@pytest.mark.full("tensorflow")
def test_it_resumes_exactly(case, tmp_path):
    def new_model(seed):
        keras.utils.set_random_seed(seed)
        stack = [keras.Input(X.shape[1:], batch_size=4), layer := case[0]()]
        model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(1)])
        case[1](layer)
        model.compile(Adam(0.01, jit_compile=False), "mse", metrics=["mae"])
        return model

    def train(model):
        model.fit(X, X[:, 0, :1], 4, shuffle=False, verbose=0)
        return model.variables

    saver, unbroken, resumed = ModelSaver(tmp_path, incremental=True), new_model(0), new_model(1)
    for step in (1, 2):
        train(unbroken)
        saver.save_latest(unbroken, step)
    saver.resume(resumed)
    assert_identical(train(resumed), train(unbroken))
