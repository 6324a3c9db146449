"""The mean of several checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any

import keras
import numpy as np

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
        trial = _with_one_more(mean, len(used), model)
        if score_fn is not None:
            model.set_weights(trial)
            scored = replace(candidate, score=score_fn(model))
            if not isfinite(scored.score or 0) or (soup and is_better(soup, scored)):
                continue
            soup = scored
        used.append(candidate)
        mean = trial
    if not used:
        raise ValueError("`score_fn` gave no candidate a finite score.")
    return mean, used


def _with_one_more(mean: list[Any], count: int, model: Any) -> list[Any]:
    """Weights that are no floats, such as counters, keep the first checkpoint's values."""
    result = []
    for position, weight in enumerate(model.weights):
        value = np.array(keras.ops.convert_to_numpy(weight))
        if keras.backend.is_float_dtype(weight.dtype):
            value = value.astype("float64" if weight.dtype == "float64" else "float32")
            if count:
                value = mean[position] + (value - mean[position]) / (count + 1)
        elif count:
            value = mean[position]
        result.append(np.asarray(value))
    return result
