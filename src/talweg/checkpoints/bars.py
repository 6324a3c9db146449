"""The progress of a save or a load, in the style of `fit`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from talweg.store import progress

_MEGABYTE = 10**6


def showing(verbose: Any) -> AbstractContextManager[None]:
    def bar(title: str, total: int) -> Callable[[int], None]:
        print(title, flush=True)
        style = 2 if verbose == 2 else 1
        own = keras.utils.Progbar(-(-total // _MEGABYTE), verbose=style, unit_name="MB")
        return lambda done: own.update(-(-done // _MEGABYTE))

    return progress.showing(bar if verbose else None)
