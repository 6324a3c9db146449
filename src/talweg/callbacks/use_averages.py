"""Validating on, and ending with, the averaged weights."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras

from talweg._core.notices import TalwegWarning
from talweg.batch_norm import refresh_batch_norm
from talweg.engine.building import build_optimizer
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.nesting import find_all


class UseAverages(keras.callbacks.Callback):
    """Puts the averages in the model from an epoch's last batch until the next epoch begins.

    Validation and every other callback's `on_epoch_end` see the averages, whatever the order of
    the list, and `fit` ends on them. Training, also in a later `fit`, goes on from the live
    weights. In `evaluate` and `predict` it swaps them in for that call alone.

    Args:
        refresh_data: If given, batch-norm statistics are recomputed on it for the averaged
            weights at each swap; see `talweg.refresh_batch_norm`.
    """

    def __init__(self, refresh_data: Any = None) -> None:
        super().__init__()
        if isinstance(refresh_data, Iterator):
            raise ValueError(
                "`refresh_data` is read once an epoch, so it cannot be an iterator. "
                f"Received: refresh_data={refresh_data!r}"
            )
        self.refresh_data = refresh_data
        self._in_epoch = False
        self._swapped_for_call = False
        self._swapped_for_epoch = False

    def _optimizers(self) -> list[AveragedOptimizerWrapper]:
        """One, or one for each part that averages."""
        # On JAX, reading `self.model` also brings the variables back from the compiled loop.
        build_optimizer(self.model)
        optimizers = find_all(self.model.optimizer, AveragedOptimizerWrapper)  # type: ignore[type-abstract]
        if not optimizers:
            raise ValueError(
                "UseAverages needs an averaging optimizer, such as `MovingAverage(optimizer)`. "
                f"Received: {self.model.optimizer!r}"
            )
        for optimizer in optimizers:
            optimizer.follow(self.model)
        return optimizers

    def _swap_in(self) -> bool:
        waiting = [optimizer for optimizer in self._optimizers() if not optimizer.swapped]
        for optimizer in waiting:
            optimizer.swap_weights()
        if waiting and self.refresh_data is not None:
            waiting[-1].keep_live_non_trainable()
            refresh_batch_norm(self.model, self.refresh_data, verbose=0)
        return bool(waiting)

    def _swap_out(self, to_train: bool) -> None:
        for optimizer in reversed(self._optimizers()):
            if to_train:
                optimizer._swap_out_to_train()
            elif optimizer.swapped:
                optimizer.swap_weights()
        self._swapped_for_epoch = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._averages_non_trainable = any(o.averages_non_trainable for o in self._optimizers())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = True
        self._swap_out(to_train=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._swapped_for_epoch:  # the data had more batches than it announced
            self._swap_out(to_train=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._averages_non_trainable:
            for optimizer in self._optimizers():
                optimizer.update_non_trainable()
        steps = self.params.get("steps")
        if steps and batch + 1 >= steps:
            self._swapped_for_epoch = self._swap_in()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = False
        if self._swap_in() and not self.model.stop_training:
            warnings.warn(
                "Without validation data or a known number of steps, the averages are swapped in "
                "only when UseAverages's turn comes. List it before the other callbacks, or pass "
                "`steps_per_epoch`.",
                TalwegWarning,
                stacklevel=2,
            )

    def on_test_begin(self, logs: Any = None) -> None:
        self._swapped_for_call = self._swap_in() and not self._in_epoch

    def on_test_end(self, logs: Any = None) -> None:
        if self._swapped_for_call:
            self._swap_out(to_train=False)

    on_predict_begin = on_test_begin
    on_predict_end = on_test_end
