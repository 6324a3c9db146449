"""Noting a signal for as long as `fit` runs."""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from talweg._core.interrupts import intercept
from talweg._core.keras_hooks.callers import running_fit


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


class Ending:
    """Notes SIGTERM and Ctrl-C, to deliver once the run is saved. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._process = os.getpid()
        self._undos = [
            intercept(number, partial(self._note, number))
            for number in (signal.SIGTERM, signal.SIGINT)
            if signal.getsignal(number) is not signal.SIG_IGN
        ]

    def _note(self, number: signal.Signals) -> None:
        if os.getpid() != self._process:  # a worker that was forked to read data
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        is_insistent = self.received == number == signal.SIGINT
        self.received = number
        if is_insistent:
            self.deliver()

    def stop_watching(self) -> None:
        while self._undos:
            self._undos.pop()()

    def deliver(self) -> None:
        """If one has come, this does not return."""
        self.stop_watching()
        if self.received:
            sys.stdout.flush()
            signal.raise_signal(self.received)
            # Another handler has returned, or this is a container's first process, which is spared.
            raise SystemExit(128 + self.received)
