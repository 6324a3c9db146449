"""Noting a SIGTERM for as long as `fit` runs."""

import inspect
import signal
from collections.abc import Callable
from typing import Any

from talweg._core.interrupts import intercept


def running_fit(model: Any) -> dict[str, Any] | None:
    """The arguments of the model's `fit`, if the caller is inside it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


class Preemption:
    def __init__(self) -> None:
        self.requested = False
        self._undo: Callable[[], None] | None = None

    def watch(self, model: Any) -> None:
        self.stop_watching()
        self.requested = False
        in_fit = running_fit(model) is not None

        def note() -> None:
            if in_fit and running_fit(model) is None:
                # `fit` ended by an exception, of which Keras tells no callback.
                self.stop_watching()
                signal.raise_signal(signal.SIGTERM)
            self.requested = True

        self._undo = intercept(signal.SIGTERM, note)

    def stop_watching(self) -> None:
        if self._undo is not None:
            self._undo()
            self._undo = None
