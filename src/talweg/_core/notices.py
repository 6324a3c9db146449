"""talweg's warnings."""

import math
import warnings

from talweg._core.variables import path_of
from talweg.backend import Variable

# Below this, a pass over the whole table costs less than the rest of a small step.
LARGE_TABLE_SIZE = 500_000


class TalwegWarning(UserWarning):
    """Something is probably not set up as its author meant."""


class SlowPathWarning(TalwegWarning):
    """The numbers are right, but a step costs as much as a large table, not as its batch."""


class Notices:
    """Gives each of one optimizer's warnings once.

    Attributes:
        slow_paths: By a table's `id`, why its steps cost as much as all its rows; small ones too.
    """

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.slow_paths: dict[int, str] = {}

    def warn(self, message: str, category: type[Warning] = TalwegWarning) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, category, stacklevel=2)

    def slow_path(self, table: Variable, reason_and_cure: str) -> None:
        self.slow_paths[id(table)] = reason_and_cure
        if is_large(table):
            self.warn(
                f"Training {path_of(table)!r} costs time for all of its {table.shape[0]:,} rows, "
                f"because {reason_and_cure}",
                SlowPathWarning,
            )


def is_large(table: Variable) -> bool:
    return bool(math.prod(table.shape) >= LARGE_TABLE_SIZE)
