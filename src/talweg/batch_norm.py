"""Recomputing batch-norm statistics for weights that were never trained with them."""

from typing import Any

import keras
import numpy as np

from talweg._core import keras_versions
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import own_writes
from talweg.backend import Tensor, native


def refresh_batch_norm(
    model: Any,
    data: Any,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: int | str = "auto",
) -> None:
    """Recompute the statistics of a model's batch-norm layers from data.

    Use it after you have put weights into the model that it was never trained with, such as
    averages. The moving mean and the moving variance of each `BatchNormalization` layer become the
    mean of their values over the batches of `data`. Each batch counts in proportion to its size.

    Frozen layers, the layers' momentum, all other weights and the state of random layers stay as
    they are. If an error occurs, so do the statistics.

    Args:
        model: A built Keras model, which is changed in place.
        data: Anything that `fit` takes as `x`, or a tuple `(x, y)`. Targets are not used.
        batch_size: The size of a batch, if `data` is arrays. The default is 32.
        steps: How many batches to take. The default is all, so endless data needs a number.
        verbose: As in `model.predict`. With 0, there is no progress bar.

    Example:
        >>> norm = keras.layers.BatchNormalization()
        >>> model = keras.Sequential([keras.Input((1,)), norm])
        >>> talweg.refresh_batch_norm(model, np.array([[1.0], [5.0]]), verbose=0)
        >>> norm.moving_mean.numpy().tolist(), norm.moving_variance.numpy().tolist()
        ([3.0], [4.0])
    """
    if not model.built:
        raise ValueError(f"The model {model.name!r} is not built, so it has no statistics.")
    layers = [
        layer
        for layer in keras_private.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    if not layers:
        return
    statistics = [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]
    momenta = [layer.momentum for layer in layers]
    state = [(v, native.copy(native.read(v))) for v in model.non_trainable_variables]
    try:
        for layer in layers:
            layer.momentum = 0.0  # each batch leaves exactly its own statistics
        probe = _Probe(model, lambda: statistics)
        with own_writes():
            sizes, *per_batch = probe.run(_inputs(model, data), batch_size, verbose, steps)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        with own_writes():
            for variable, value in state:
                variable.assign(value)
    # Statistics for swapped-in averages are not those that training is to go on from.
    with own_writes():
        for variable, values in zip(statistics, per_batch, strict=True):
            variable.assign(np.average(values.astype("float64"), axis=0, weights=sizes))


def _inputs(model: Any, data: Any) -> Any:
    """Drop the targets of an `(x, y)` tuple, unless the tuple is the model's several inputs."""
    if not isinstance(data, tuple):
        return data
    input_count = len(getattr(model, "inputs", None) or ())
    is_inputs = input_count == len(data) > 1 and not keras.tree.is_nested(data[0])
    return data if is_inputs else data[0]


class _Probe(keras.Model):
    """Runs a model in training mode, and outputs the batch's size and statistics."""

    def __init__(self, model: Any, statistics: Any) -> None:
        super().__init__(autocast=False, name="refresh_batch_norm")
        self.model = model
        self.statistics = statistics
        self.built = True

    def run(self, *arguments: Any) -> list[Any]:
        is_jax = keras.backend.backend() == "jax"
        self.compile(optimizer=None, jit_compile=is_jax)
        weights = [(variable, variable.value) for variable in self.trainable_variables]
        try:
            return list(self.predict(*arguments))
        except BaseException:
            if is_jax:  # `predict` takes the values out of the variables, and leaves them so
                for variable, value in weights:
                    variable.assign(value)
                keras_versions.sync_state(self)
            raise

    def call(self, inputs: Any) -> list[Tensor]:
        self.model(inputs, training=True)
        size = keras.ops.shape(keras.tree.flatten(inputs)[0])[0]
        values = [native.copy(native.read(variable))[None] for variable in self.statistics()]
        return [keras.ops.zeros((1,), "int32") + size, *values]
