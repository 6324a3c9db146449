"""Building a model's optimizer early, for whatever needs its state before the first step."""

from typing import Any

from talweg._core.strategies import strategy_scope


def build_optimizer(model: Any) -> None:
    """On TensorFlow `fit` leaves this to the first step, and loaded state waits with it."""
    optimizer = getattr(model, "optimizer", None)
    if model.built and optimizer is not None and not optimizer.built:
        with strategy_scope(model):
            optimizer.build(model.trainable_variables)
