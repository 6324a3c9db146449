"""Showing how far a long save or load has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Bar: TypeAlias = Callable[[str, int], Callable[[int], None]]
"""From a title and a total in bytes, to a function that is told how many are done."""

PATIENCE = 3.0  # seconds
FEWEST_BYTES = 2**27

_shown: ContextVar[tuple[Bar, float] | None] = ContextVar("progress", default=None)


@contextmanager
def showing(bar: Bar | None) -> Iterator[None]:
    """Once the block has taken a while, each large job within it gets a bar."""
    before = _shown.get()
    _shown.set(bar and (bar, time.monotonic() + PATIENCE))
    try:
        yield
    finally:
        _shown.set(before)  # a resume's block may end in another context


class Job:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._update: Callable[[int], None] | None = None

    def advance(self, size: int) -> None:
        self._done += size
        if not self._update and self._total >= FEWEST_BYTES and (shown := _shown.get()):
            bar, due = shown
            self._update = bar(self._title, self._total) if time.monotonic() >= due else None
        if self._update:
            self._update(self._done)
