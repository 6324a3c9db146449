"""Which variables `lazy=` makes tables, and which path their updates take."""

import re
from typing import Any, Literal, NamedTuple

from talweg._core import checks
from talweg._core.notices import Notices
from talweg._core.variables import is_overwritten, name_of, path_of
from talweg.backend import Variable


class TablePath(NamedTuple):
    """How a table was updated in the latest step.

    Attributes:
        table: The variable.
        path: "kernel" for a loop in machine code over the touched rows, "rows" for the framework's
            own operations on them, and "whole" where a step costs as much as the table. It is
            "unknown" before the table's first update.
        reason: Why it is not a quicker one; None for "kernel".
    """

    table: Variable
    path: Literal["kernel", "rows", "whole", "unknown"]
    reason: str | None


def with_slow_paths(paths: list[TablePath], notices: Notices) -> list[TablePath]:
    """As a stage that has given these notices sees the paths beneath it."""
    reasons = [notices.slow_paths.get(id(path.table)) for path in paths]
    return [
        TablePath(path.table, "whole", reason) if reason else path
        for path, reason in zip(paths, reasons, strict=True)
    ]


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
    paths = [path_of(variable) for variable in variables]
    shown = ", ".join(map(repr, paths[:8])) + (", ..." if len(paths) > 8 else "")
    return (
        f"lazy={lazy!r} found no table among {shown}, so every update is dense. `lazy=True` picks "
        'the variables named "embeddings"; `lazy="regex"` picks by variable path.'
    )


def not_a_table_message(variable: Variable, lazy: bool | str) -> str:
    path = path_of(variable)
    return (
        f"{path!r} has a sparse gradient, but lazy={lazy!r} does not make it a table, so it is "
        f'updated densely. `lazy="regex"` picks tables by variable path: {re.escape(path)!r}.'
    )
