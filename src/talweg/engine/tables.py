"""Which variables `lazy=` makes tables, and which path their updates take."""

import re
from typing import Any, Literal, NamedTuple

from talweg._core import checks
from talweg._core.paths import some_paths
from talweg._core.variables import is_overwritten, name_of, path_of
from talweg.backend import Variable


class TablePath(NamedTuple):
    """How a table was updated in the latest step. `optimizer.table_paths()` gives a list of these.

    Args:
        table: The variable.
        path: "kernel" stands for a loop in machine code over the touched rows, and "rows" for the
            framework's own operations on them. "whole" says that a step costs as much as the whole
            table. Before the table's first update it is "unknown".
        reason: Why the table took no quicker path. It is None for "kernel".

    Example:
        >>> optimizer = talweg.optimizers.LazyAdam()
        >>> optimizer.build([keras.Variable(np.ones((2, 1), "float32"), name="embeddings")])
        >>> [(each.table.name, each.path, each.reason) for each in optimizer.table_paths()]
        [('embeddings', 'unknown', 'it has had no update yet')]
    """

    table: Variable
    path: Literal["kernel", "rows", "whole", "unknown"]
    reason: str | None


def checked_lazy(lazy: Any) -> bool | str:
    if isinstance(lazy, bool):
        return lazy
    if not isinstance(lazy, str) or not lazy:
        checks.reject("lazy", lazy, "True, False, or a regular expression for variable paths")
    try:
        re.compile(lazy)
    except re.error as error:
        checks.reject("lazy", lazy, f"a valid regular expression ({error})")
    return lazy


def is_table(variable: Variable, lazy: bool | str) -> bool:
    if not lazy or len(variable.shape) == 0 or is_overwritten(variable):
        return False
    if lazy is True:
        return name_of(variable) == "embeddings"
    return re.search(lazy, path_of(variable)) is not None


def no_table_message(variables: list[Variable], lazy: bool | str) -> str:
    return (
        f"lazy={lazy!r} found no table among {some_paths(variables)}, so every update is dense. "
        '`lazy=True` picks the variables named "embeddings"; `lazy="regex"` picks by variable path.'
    )


def not_a_table_message(variable: Variable, lazy: bool | str) -> str:
    path = path_of(variable)
    return (
        f"{path!r} has a sparse gradient, but lazy={lazy!r} does not make it a table, so it is "
        f'updated densely. `lazy="regex"` picks tables by variable path: {re.escape(path)!r}.'
    )
