"""A small model with a table, and data for it."""

import keras
import numpy as np

import talweg
from support.arrays import snapshot

ROWS = 40


def small_model(optimizer, layer=talweg.layers.SparseEmbedding, rows=ROWS, **compile_arguments):
    """Always the same initial weights."""
    ids = keras.Input((3,), dtype="int32")
    vectors = layer(rows, 4, embeddings_initializer=Fixed(), name="table")(ids)
    head = keras.layers.Dense(1, kernel_initializer=Fixed(), name="head")
    model = keras.Model(ids, head(keras.layers.Flatten()(vectors)))
    model.compile(optimizer, "mse", **compile_arguments)
    return model


@keras.saving.register_keras_serializable("tests")
class Fixed(keras.initializers.Initializer):
    """The same values on every back end."""

    def __call__(self, shape, dtype=None):
        values = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype("float32")
        return keras.ops.convert_to_tensor(values, dtype)

    def get_config(self):
        return {}


def batch_norm_model(optimizer, dropout=0.0, **compile_arguments):
    """With a table, batch norm and a frozen layer."""
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            talweg.layers.SparseEmbedding(ROWS, 4, embeddings_initializer=Fixed()),
            keras.layers.Flatten(),
            keras.layers.Dense(3, kernel_initializer=Fixed(), use_bias=False, trainable=False),
            keras.layers.BatchNormalization(momentum=0.75, name="norm"),
            keras.layers.Dropout(dropout, seed=7),
            keras.layers.Dense(1, kernel_initializer=Fixed()),
        ]
    )
    model.compile(optimizer, "mse", **compile_arguments)
    return model


def data(size=24, seed=1):
    """The last ten rows of the table never occur."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, ROWS - 10, (size, 3), dtype="int32")
    return ids, generator.normal(size=(size, 1)).astype("float32")


def fit(model, size=24, seed=1, batch_size=4, **arguments):
    """Train in a fixed order, and return the weights."""
    x, y = data(size, seed)
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **arguments)
    return snapshot(model.weights)
