"""Summing the gradients of repeated ids: by a kernel where one can run, else by the framework."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import keras

from talweg.backend import Tensor, Variable, joiner, kernels, native
from talweg.backend.protocol import IdsAndValues
from talweg.engine.gradients import (
    CheckedRows,
    Gradient,
    Pairs,
    TouchedRows,
    as_dense,
    rows_or_dense,
)
from talweg.kernels import library
from talweg.kernels.buffers import MOST_ROWS


def why_no_kernel(tables: Sequence[Variable], jit_compile: bool | str) -> list[str | None]:
    """For each table, whatever the rule is."""
    if jit_compile is False or not tables:
        return ["the optimizer has `jit_compile=False`"] * len(tables)
    unavailable = library.why_unavailable()
    here = [unavailable] * len(tables) if unavailable else kernels.why_not(tables)
    return [
        _why_not_its_form(table.dtype, tuple(table.shape)) or reason
        for table, reason in zip(tables, here, strict=True)
    ]


@cache
def _why_not_its_form(dtype: Any, shape: tuple[int, ...]) -> str | None:
    if (name := keras.backend.standardize_dtype(dtype)) not in ("float32", "bfloat16"):
        return f"kernels are for float32 and bfloat16, and it is {name}"
    fits = 0 < shape[0] <= MOST_ROWS and 0 not in shape
    return None if fits else f"kernels are not for its shape, {shape}"


def merged_rows(ids: Tensor, values: Tensor, row_count: int) -> TouchedRows:
    return TouchedRows(*native.merge_rows(ids, values, row_count))


def merged(pairs: Pairs, jit_compile: bool | str) -> Pairs:
    """With `TouchedRows` in the place of all `CheckedRows`, of all tables at once if that helps."""
    pairs = list(pairs)
    places = [place for place, (rows, _) in enumerate(pairs) if type(rows) is CheckedRows]
    obstacles = why_no_kernel([pairs[place][1] for place in places], jit_compile)
    by_merger = defaultdict(list)
    for place, obstacle in zip(places, obstacles, strict=True):
        by_merger[_merge_by_framework if obstacle else kernels.merge].append(place)
    for merge, own in by_merger.items():
        gradients, tables = zip(*(pairs[place] for place in own), strict=True)
        results = merge(gradients, [table.shape[0] for table in tables])
        for place, rows, table in zip(own, results, tables, strict=True):
            pairs[place] = TouchedRows(*rows), table
    return pairs


def _merge_by_framework(
    gradients: Sequence[IdsAndValues], row_counts: list[int]
) -> list[IdsAndValues]:
    if joiner:
        return joiner.merge(gradients, row_counts)
    return [native.merge_rows(*rows, n) for rows, n in zip(gradients, row_counts, strict=True)]


def standardize(gradient: Any, variable: Variable, is_table: bool) -> Gradient:
    """Of a `checked` gradient: a table's as `TouchedRows` where possible, all else dense."""
    gradient = rows_or_dense(gradient, variable, is_table)
    if type(gradient) is CheckedRows:
        gradient = merged_rows(*gradient, variable.shape[0])
    return gradient if is_table else as_dense(gradient, variable)
