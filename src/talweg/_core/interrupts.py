"""Holding a signal back until a step that must not be torn is over."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def intercept(number: signal.Signals, note: Callable[[], None]) -> Callable[[], None]:
    """Call `note` in place of a signal's handler, and return the function that undoes this.

    Only the main thread gets signals, so elsewhere it does nothing.
    """
    previous = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        return lambda: None
    signal.signal(number, lambda *_: note())

    def undo() -> None:
        signal.signal(number, previous)

    return undo


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C only after the block."""
    received = threading.Event()
    undo = intercept(signal.SIGINT, received.set)
    try:
        yield
    finally:
        undo()
        if received.is_set():
            signal.raise_signal(signal.SIGINT)
