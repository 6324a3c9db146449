"""Looking up the call stack, for what Keras tells neither a callback nor an optimizer."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras


def running(cls: type, *methods: str) -> Iterator[dict[str, Any]]:
    """The local variables of each such method that the caller is inside, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(frame.f_locals.get("self"), cls):
            yield dict(frame.f_locals)
        frame = frame.f_back


def running_fit(model: Any) -> dict[str, Any] | None:
    """The local variables of the model's `fit`, if the caller is inside it."""
    return next((fit for fit in running(keras.Model, "fit") if fit["self"] is model), None)
