"""Building the optimizer early, for callbacks that need its state before the first step."""

from typing import Any


def build_optimizer(model: Any) -> None:
    """On TensorFlow `fit` leaves this to the first step, and loaded state waits with it."""
    if model.built and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
