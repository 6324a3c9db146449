"""Creating a model's variables early, for whatever needs them before the first step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable


def _beside_weights(model: Any) -> AbstractContextManager[Any]:
    """The scope of TensorFlow's strategy; the other back ends need none."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def build_for(model: Any, optimizer: Any, weights: list[Variable]) -> None:
    with _beside_weights(model):
        optimizer.build(weights)


def build_optimizer(model: Any) -> None:
    """On TensorFlow `fit` leaves this to the first step, and loaded state waits with it."""
    optimizer = getattr(model, "optimizer", None)
    if model.built and optimizer is not None and not optimizer.built:
        build_for(model, optimizer, model.trainable_variables)


def build_from_batch(model: Any, batch: Any) -> None:
    """Create the variables of the model, its loss and its metrics, without a step."""
    with _beside_weights(model):
        keras_private.build_symbolically(model, batch)
