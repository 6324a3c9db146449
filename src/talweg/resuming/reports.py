"""Telling the callbacks of each validation, in a run that also validates within its epochs."""

import math
from collections.abc import Sequence
from typing import Any

from keras import callbacks

from talweg._core.notices import Notices

_FOLLOWERS = (
    *(callbacks.EarlyStopping, callbacks.ReduceLROnPlateau, callbacks.ModelCheckpoint),
    *(callbacks.History, callbacks.CSVLogger, callbacks.SwapEMAWeights),
    callbacks.LearningRateScheduler,  # which then only logs the rate
)


def follows_validations(callback: Any) -> bool:
    """Whether its `on_epoch_end` is also called after a validation within an epoch."""
    return bool(getattr(callback, "at_each_validation", isinstance(callback, _FOLLOWERS)))


def report(
    listed: Sequence[Any], history: Any, epoch: int, logs: dict[str, Any], ends_epoch: bool
) -> None:
    """Call `on_epoch_end`, with the number that makes each of Keras's callbacks act rightly."""
    earlier_reports = len(history.epoch)
    for callback in listed:
        if isinstance(callback, callbacks.EarlyStopping):
            if epoch >= callback.start_from_epoch:  # it never stops in what it takes for epoch 0
                callback.on_epoch_end(max(epoch, earlier_reports), logs)
        elif isinstance(callback, callbacks.SwapEMAWeights) and not ends_epoch:
            callback.on_epoch_end(-1, logs)  # after the last epoch it would drop the live weights
        else:
            callback.on_epoch_end(epoch, logs)
        is_csv = isinstance(callback, callbacks.CSVLogger)
        if is_csv and (lost := sorted(logs.keys() - set(callback.keys))):
            Notices().warn(
                f"CSVLogger has no column for {lost}, which the first validation did not log. "
                "Give the callback that logs them the attribute `at_each_validation = True`."
            )
    _align(history, logs, earlier_reports)


def _align(history: Any, logs: dict[str, Any], earlier_reports: int) -> None:
    """Each entry gets a value for each report, so that all can be plotted over "batches"."""
    for name, values in history.history.items():
        gaps = [math.nan] * (len(history.epoch) - len(values))
        is_latest_given = name in logs and len(history.epoch) > earlier_reports
        place = len(values) - is_latest_given
        values[place:place] = gaps


def go_on_training(listed: Sequence[Any], epoch: int) -> None:
    """After a report within an epoch."""
    for callback in listed:
        if isinstance(callback, callbacks.SwapEMAWeights):
            callback.on_epoch_begin(epoch)
