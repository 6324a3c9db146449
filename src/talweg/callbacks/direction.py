"""Whether more of a monitored score is better: the metric knows, and else its name may tell."""

import os
import warnings
from collections.abc import Collection
from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg._core.notices import TalwegWarning
from talweg.checkpoints import ModelSaver
from talweg.store.folder import stored_mode
from talweg.store.ranking import Candidate

_LOWER = {
    "crossentropy", "divergence", "error", "false", "hinge", "logcosh", "loss", "mae", "mape",
    "mse", "msle", "perplexity", "poisson", "rmse",
}  # fmt: skip
_HIGHER = {
    "acc", "accuracy", "auc", "correlation", "f1", "fbeta", "iou", "io", "precision", "r2",
    "recall", "sensitivity", "similarity", "specificity", "true",
}  # fmt: skip


def mode_of_name(monitor: str) -> str | None:
    words = monitor.lower().split("_")
    lower, higher = not _LOWER.isdisjoint(words), not _HIGHER.isdisjoint(words)
    if words[-1] == "loss" or (lower and not higher):
        return "min"
    return "max" if higher and not lower else None


def mode_of_metric(monitor: str, model: Any, logged: Collection[str]) -> str | None:
    """`logged` has the names in a batch's logs; Keras builds the metrics in the first batch."""
    name, outer = monitor.removeprefix("val_"), getattr(model, "metrics", ())
    metrics = [metric for each in outer for metric in (each, *getattr(each, "metrics", ()))]
    found = [metric for metric in metrics if metric.name == name]
    if not found and name in logged:  # with several outputs, an output's name comes first
        found = [m for m in metrics if name.endswith(f"_{m.name}") and m.name not in logged]
    modes = set(map(keras_private.mode_of, found))
    return modes.pop() if len(modes) == 1 else None


class AutoModeSaver(ModelSaver):
    """Until `settle` can ask the metric, its mode is the folder's, or else that of the name."""

    def __init__(self, dir: str | os.PathLike[str], monitor: str, **options: Any) -> None:
        self._monitor, self.is_settled = monitor, False
        self._known_mode = stored_mode(dir) or mode_of_name(monitor)
        super().__init__(dir, mode=self._known_mode or "min", **options)

    def settle(self, model: Any, logged: Collection[str]) -> None:
        by_name = mode_of_name(self._monitor)
        mode = mode_of_metric(self._monitor, model, logged) or by_name
        if mode is None:
            raise self._unknown_mode()
        # A run that was ranked by the name must be able to go on.
        if by_name and by_name != mode and stored_mode(self.dir) == by_name:
            message = (
                f"{self.dir!r} ranks its checkpoints by mode={by_name!r} and goes on so, but the "
                f"metric of monitor={self._monitor!r} asks for mode={mode!r}. Use a new folder to "
                f"follow the metric, or pass mode={by_name!r}."
            )
            warnings.warn(message, TalwegWarning, stacklevel=2)
            mode = by_name
        self._folder.rank_by(mode)
        self._known_mode, self.is_settled = mode, True

    def save_best(self, model: Any, score: Any, step: int, name: str = "model") -> Candidate | None:
        if self._known_mode is None:
            raise self._unknown_mode()
        return super().save_best(model, score, step, name)

    def _unknown_mode(self) -> ValueError:
        return ValueError(
            "Neither a metric nor the name says whether more is better: pass mode='min' or "
            f"mode='max'. Received: monitor={self._monitor!r}"
        )
