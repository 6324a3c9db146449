"""The mean of several checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import keras
import numpy as np

from talweg.checkpoints.keyed_tables import check_same_keys
from talweg.checkpoints.moving import assign
from talweg.checkpoints.walk import borrowed
from talweg.store.formats.pieces import AnyArray, Array, kept_aside, part_of
from talweg.store.ranking import Candidate, IsBetter


def mean_of(
    model: Any,
    candidates: Sequence[Candidate],
    load: Callable[[Candidate], None],
    score_fn: Callable[[Any], float] | None,
    is_better: IsBetter,
) -> tuple[list[Any], list[Candidate]]:
    """The mean, or the greedy soup of Wortsman et al. (2022), and what went in. It sets weights."""
    used: list[Candidate] = []
    mean: list[Any] = []
    soup: Candidate | None = None
    for candidate in candidates:
        load(candidate)
        if used:
            check_same_keys(model, mean, (used[0].path, candidate.path))
        trial = _with_one_more(mean, len(used), model)
        if score_fn is not None:
            set_weights(model, trial)
            scored = replace(candidate, score=score_fn(model))
            if not isfinite(scored.score or 0) or (soup and is_better(soup, scored)):
                continue
            soup = scored
        used.append(candidate)
        mean = trial
    if not used:
        raise ValueError("`score_fn` gave no candidate a finite score.")
    return mean, used


def weights_of(model: Any) -> list[AnyArray]:
    """Copies, of which the large ones are in temporary files."""
    return [
        kept_aside(value, value.dtype, value.__getitem__) for value in map(borrowed, model.weights)
    ]


def set_weights(model: Any, values: list[AnyArray]) -> None:
    for weight, value in zip(model.weights, values, strict=True):
        assign(weight, value, None)


def _with_one_more(mean: list[AnyArray], count: int, model: Any) -> list[AnyArray]:
    """Weights that are no floats, such as counters, keep the first checkpoint's values."""
    result: list[AnyArray] = []
    for position, weight in enumerate(model.weights):
        value = borrowed(weight)
        if not keras.backend.is_float_dtype(weight.dtype):
            result.append(mean[position] if count else value.copy())
            continue
        dtype = np.dtype("float64" if value.dtype == "float64" else "float32")
        part = partial(_mean_of_rows, mean[position] if count else None, count, value, dtype)
        result.append(kept_aside(value, dtype, part))
    return result


def _mean_of_rows(mean: AnyArray | None, count: int, value: Array, dtype: Any, rows: Any) -> Any:
    new = value[rows].astype(dtype)
    if mean is None:
        return new
    old = part_of(mean, rows)
    return old + (new - old) / (count + 1)
