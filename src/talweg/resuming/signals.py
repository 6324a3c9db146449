"""Holding the signals that would end a run, until it is saved."""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial

from talweg._core.interrupts import intercept
from talweg.resuming.forked_readers import note_signal, spare_from


def notices_to_end() -> list[signal.Signals]:
    """SLURM's usual one is SIGUSR1, to which a program may have given a meaning of its own."""
    user = getattr(signal, "SIGUSR1", None)
    return [signal.SIGTERM, *([user] if user and signal.getsignal(user) is signal.SIG_DFL else [])]


class Watch:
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


class Ending:
    """Notes a signal or Ctrl-C, to deliver once the run is saved. A second Ctrl-C is not held.

    Args:
        is_shared: Whether several workers must end at the same batch.

    Attributes:
        noted: What this process has got.
        received: What the run ends on. Among workers, that is set only by `heed`.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.noted: signal.Signals | None = None
        self.received: signal.Signals | None = None
        self._is_shared = is_shared
        numbers = [*notices_to_end(), signal.SIGINT]
        heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
        self._watch: Watch | None = Watch(heeded, self._note)

    def _note(self, number: signal.Signals) -> None:
        is_insistent = self.noted == number == signal.SIGINT
        self.noted = number
        if is_insistent or not self._is_shared:
            self.received = number
        if is_insistent:
            self.deliver()

    def heed(self, number: int) -> None:
        """The signal that some worker has got, or 0."""
        self.received = signal.Signals(number) if number else None

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None

    def deliver(self) -> None:
        """If one has come, this does not return."""
        self.stop_watching()
        if number := self.received or self.noted:
            sys.stdout.flush()
            signal.raise_signal(number)
            # Another handler has returned, or this is a container's first process, which is spared.
            raise SystemExit(128 + number)
