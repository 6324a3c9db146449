"""talweg's warnings."""

import math
import warnings

from talweg._core.variables import path_of
from talweg.backend import Variable
from talweg.backend.protocol import LARGE_TABLE_SIZE


class TalwegWarning(UserWarning):
    """Warns that something is probably not set up as its author meant.

    The message names the cause, and usually the cure. To make such warnings errors, call
    `warnings.simplefilter("error", talweg.TalwegWarning)`. That includes `SlowPathWarning`, which
    is a subclass.

    Example:
        A lazy optimizer warns if it finds no embedding table.

        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", talweg.TalwegWarning)
        ...     talweg.optimizers.LazyAdam().build([keras.Variable([1.0], name="bias")])
        >>> print(str(caught[0].message).partition(",")[0])
        lazy=True found no table among 'bias'
    """


class SlowPathWarning(TalwegWarning):
    """Warns that each step of a lazy optimizer costs time for a whole table.

    The results are still right, but the time no longer follows the size of the batch. An optimizer
    gives the warning once, and only for a table of 500,000 numbers or more. The message names the
    reason and the cure. For a table of any size, `optimizer.table_paths()` gives the reason too.

    If you accept the cost, call `warnings.simplefilter("ignore", talweg.SlowPathWarning)`.

    Example:
        Keras's `use_ema` averages every row at every step.

        >>> import warnings
        >>> table = keras.Variable(np.zeros((500_000, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.SGD(lazy=True, use_ema=True, jit_compile=False)
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", talweg.SlowPathWarning)
        ...     optimizer.apply([talweg.Rows([7], [[1.0]])], [table])
        >>> print(str(caught[0].message).partition(", because")[0])
        Training 'embeddings' costs time for all of its 500,000 rows
    """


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
