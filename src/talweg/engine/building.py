"""Building a model's optimizer early, for whatever needs its state before the first step."""

from contextlib import nullcontext
from typing import Any


def build_optimizer(model: Any) -> None:
    """On TensorFlow `fit` leaves this to the first step, and loaded state waits with it."""
    optimizer = getattr(model, "optimizer", None)
    if model.built and optimizer is not None and not optimizer.built:
        strategy = getattr(model, "distribute_strategy", None)
        with strategy.scope() if strategy else nullcontext():
            optimizer.build(model.trainable_variables)
