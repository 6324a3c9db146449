"""Noting a signal for as long as a plain `fit` runs."""

import signal
from typing import Any

from talweg._core.keras_hooks.callers import running_fit
from talweg.resuming.signals import Watch, notices_to_end


class Preemption:
    def __init__(self) -> None:
        self.requested = False
        self._watch: Watch | None = None

    def watch(self, model: Any) -> None:
        self.stop_watching()
        self.requested = False
        in_fit = running_fit(model) is not None

        def note(number: signal.Signals) -> None:
            if in_fit and running_fit(model) is None:
                # `fit` ended by an exception, of which Keras tells no callback.
                self.stop_watching()
                signal.raise_signal(number)
            self.requested = True

        self._watch = Watch(notices_to_end(), note)

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None
