"""Doing a few things side by side, also while Python exits."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Result = TypeVar("Result")


def side_by_side(calls: Iterable[Callable[[], Result]], threads: int = 2) -> list[Result]:
    """A background save goes on after the program has ended, when no pool takes work any more."""
    with ThreadPoolExecutor(threads) as pool:
        waits: list[Callable[[], Result]] = []
        for call in calls:
            try:
                waits.append(pool.submit(copy_context().run, call).result)
            except RuntimeError:
                waits.append(call)
        return [wait() for wait in waits]
