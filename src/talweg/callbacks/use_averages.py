"""Validating on, and ending with, the averaged weights."""

import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras

from talweg._core import checks
from talweg._core.building import build_optimizer
from talweg._core.notices import TalwegWarning
from talweg.batch_norm import refresh_batch_norm
from talweg.callbacks.apply_pending import apply_pending_if_due
from talweg.callbacks.trained_part import TrainedPart
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.young import warn_if_young
from talweg.wrappers.nesting import find_all, unwrapped


class UseAverages(keras.callbacks.Callback):
    """Makes `fit` validate on the averaged weights, and end with them in the model.

    It needs an averaging optimizer, such as `MovingAverage` or `SWA`. The averages are in the model
    from the last batch of each epoch until the next epoch begins. So validation and the
    `on_epoch_end` of every other callback see them, whatever the order of the list. Training always
    goes on from the live weights, also in a later `fit`. Given to `evaluate` or `predict`, the
    callback swaps the averages in for that call alone.

    If `fit` has no validation data and does not know the number of steps, list this callback first.
    It warns if you don't. It also warns if `fit` ends while more than a tenth of the average is
    still the untrained weights.

    Args:
        refresh_data: If given, the batch-norm statistics are recomputed on this data each time the
            averages are swapped in, as by `talweg.refresh_batch_norm`. It is read again each time,
            so it cannot be an iterator.
        optimizer: The averaging optimizer, if it is not `model.optimizer`. For example, the
            `train_step` of a GAN may have one for the generator. If that optimizer trains one model
            within the whole, `refresh_data` is input for that inner model. List one callback for
            each such optimizer.

    Example:
        Two steps take the weight to 0.5 and then to 0.75. The model ends with their mean.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> sgd = talweg.optimizers.SGD(0.25)
        >>> model.compile(talweg.optimizers.SWA(sgd, start_averaging=0, average_period=1), "mse")
        >>> x, callbacks = np.ones((2, 1)), [talweg.callbacks.UseAverages()]
        >>> history = model.fit(x, x, batch_size=1, callbacks=callbacks, verbose=0)
        >>> layer.kernel.numpy().tolist()
        [[0.625]]
    """

    def __init__(self, refresh_data: Any = None, optimizer: Any = None) -> None:
        super().__init__()
        if isinstance(refresh_data, Iterator):
            raise ValueError(
                "`refresh_data` is read once an epoch, so it cannot be an iterator. "
                f"Received: refresh_data={refresh_data!r}"
            )
        if isinstance(refresh_data, keras.optimizers.Optimizer):
            checks.reject("refresh_data", refresh_data, "data; pass an optimizer as `optimizer=`")
        if optimizer is not None and not _averaging_within(optimizer):
            checks.reject("optimizer", optimizer, "an averaging one, such as `MovingAverage(...)`")
        self.refresh_data = refresh_data
        self.optimizer = optimizer
        self._part: TrainedPart | None = None
        self._in_epoch = False
        self._swapped_for_call = False
        self._may_be_swapped = False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._part = None

    def _optimizers(self) -> list[AveragedOptimizerWrapper]:
        """One, or one for each part that averages."""
        model = self.model  # on JAX, this also brings the variables back from the compiled loop
        if self.optimizer is None:
            build_optimizer(model)
        elif not self.optimizer.built:
            return self._before_build()
        elif self._part is None:
            self._part = TrainedPart(model, self.optimizer)
        optimizers = _averaging_within(self.optimizer or model.optimizer)
        if not optimizers:
            raise ValueError(
                "UseAverages needs an averaging optimizer, such as `MovingAverage(optimizer)`. If "
                "the model has a second one, pass it as `optimizer=`. "
                f"Received: {model.optimizer!r}"
            )
        for optimizer in optimizers:
            optimizer.follow(self._part or model)
        return optimizers

    def _before_build(self) -> list[AveragedOptimizerWrapper]:
        """Only the `train_step` knows a second optimizer's variables, so it is not built here."""
        layers = [each for each in unwrapped(self.optimizer) if isinstance(each, RowAwareOptimizer)]
        if any(each._storage.is_waiting for each in layers):
            raise ValueError(
                f"The state that was loaded into {self.optimizer.name!r} waits for its variables, "
                "so UseAverages cannot tell whether the model holds the averages. First call its "
                "`build` with the variables that it trains."
            )
        optimizers = _averaging_within(self.optimizer)
        for optimizer in optimizers:  # or its first step would warn that nothing is followed
            optimizer.follow(SimpleNamespace(non_trainable_weights=[]))
        return optimizers

    def _swap_in(self) -> bool:
        optimizers = self._optimizers()
        if self.optimizer is not None and not self.optimizer.built:
            raise ValueError(
                f"The optimizer {self.optimizer.name!r} has no averages, as it has made no update. "
                "Give UseAverages the one that `train_step` applies, and train first."
            )
        waiting = [optimizer for optimizer in optimizers if not optimizer.swapped]
        for optimizer in waiting:
            optimizer.swap_weights()
        if waiting and self.refresh_data is not None:
            waiting[-1].keep_live_non_trainable()
            self._refresh()
        return bool(waiting)

    def _refresh(self) -> None:
        if self._part is None:
            refresh_batch_norm(self.model, self.refresh_data, verbose=0)
        else:
            with self._part.sparing_others():
                refresh_batch_norm(self._part.network, self.refresh_data, verbose=0)

    def _swap_out(self, to_train: bool) -> None:
        for optimizer in reversed(self._optimizers()):
            if to_train:
                optimizer._swap_out_to_train()
            elif optimizer.swapped:
                optimizer.swap_weights()
        self._may_be_swapped = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._averages_non_trainable = any(o.averages_non_trainable for o in self._optimizers())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._in_epoch = epoch, True
        self._swap_out(to_train=True)
        self._may_be_swapped = True  # by a checkpoint of this epoch that is loaded next

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._may_be_swapped:  # such as by a validation within the epoch
            self._swap_out(to_train=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        apply_pending_if_due(self, self._epoch, batch)
        if self._averages_non_trainable:
            for optimizer in self._optimizers():
                optimizer.update_non_trainable()
        steps = self.params.get("steps")
        if steps and batch + 1 >= steps:
            self._may_be_swapped = self._swap_in()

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
        self._may_be_swapped = self._in_epoch

    def on_test_end(self, logs: Any = None) -> None:
        if self._swapped_for_call:
            self._swap_out(to_train=False)

    on_predict_begin = on_test_begin
    on_predict_end = on_test_end

    def on_train_end(self, logs: Any = None) -> None:
        for optimizer in self._optimizers():
            warn_if_young(optimizer)


def _averaging_within(optimizer: Any) -> list[AveragedOptimizerWrapper]:
    return find_all(optimizer, AveragedOptimizerWrapper)  # type: ignore[type-abstract]
