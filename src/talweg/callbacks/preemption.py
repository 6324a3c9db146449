"""Noting a signal for as long as `fit` runs."""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from talweg._core.interrupts import intercept
from talweg._core.keras_hooks.callers import running_fit
from talweg.callbacks.workers import note_signal, spare_from


def _notices_to_end() -> list[signal.Signals]:
    """SLURM's usual one is SIGUSR1, to which a program may have given a meaning of its own."""
    user = getattr(signal, "SIGUSR1", None)
    return [signal.SIGTERM, *([user] if user and signal.getsignal(user) is signal.SIG_DFL else [])]


class _Watch:
    def __init__(
        self, numbers: list[signal.Signals], note: Callable[[signal.Signals], None]
    ) -> None:
        self._process, self._note = os.getpid(), note
        self._undos = [intercept(number, partial(self._take, number)) for number in numbers]
        spare_from(set(numbers) - {signal.SIGINT})

    def _take(self, number: signal.Signals) -> None:
        if os.getpid() == self._process:
            note_signal()
            self._note(number)
        elif number != signal.SIGINT:  # in a worker that was forked to read data
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def stop(self) -> None:
        spare_from(())
        while self._undos:
            self._undos.pop()()


class Preemption:
    def __init__(self) -> None:
        self.requested = False
        self._watch: _Watch | None = None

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

        self._watch = _Watch(_notices_to_end(), note)

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None


class Ending:
    """Notes a signal or Ctrl-C, to deliver once the run is saved. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        numbers = [*_notices_to_end(), signal.SIGINT]
        heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
        self._watch: _Watch | None = _Watch(heeded, self._note)

    def _note(self, number: signal.Signals) -> None:
        is_insistent = self.received == number == signal.SIGINT
        self.received = number
        if is_insistent:
            self.deliver()

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None

    def deliver(self) -> None:
        """If one has come, this does not return."""
        self.stop_watching()
        if self.received:
            sys.stdout.flush()
            signal.raise_signal(self.received)
            # Another handler has returned, or this is a container's first process, which is spared.
            raise SystemExit(128 + self.received)
