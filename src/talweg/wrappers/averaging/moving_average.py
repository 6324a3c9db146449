"""Exponential moving averages, as in TensorFlow Addons and in the Model Garden."""

import math
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.wrappers.averaging.closed_form import ClosedFormAverage

_NEVER = 2**30  # a step that no run reaches, and that int32 can still add to
_LOG_OF_ZERO = -1e4  # finite, so that no steps times it is 0


def ema_share(since: Tensor, until: Tensor, dtype: str, decay: float, dynamic: bool) -> Tensor:
    """1 less the product of the decays of the steps `n` with `since <= n < until`.

    The decay is 0 for `n < 0`; from there it is `decay`, or if `dynamic`,
    `min(decay, (1 + n) / (10 + n))`. It is summed as logarithms, as a decay near 1 has few
    digits to spare in float32.
    """
    start = native.maximum(since, 0)
    end = native.maximum(native.zeros_like(start) + until, 0)
    steps = native.tensor(end - start, dtype)
    log_kept = native.zeros_like(steps)
    if dynamic:
        ramp = (
            _NEVER if decay == 1 else min(max(math.ceil((10 * decay - 1) / (1 - decay)), 0), _NEVER)
        )
        low, high = native.minimum(start, ramp), native.minimum(end, ramp)
        on_ramp = native.reshape(native.tensor(high - low, dtype), (-1, 1))
        # The product of (1 + n) / (10 + n) telescopes to nine factors (low + j) / (high + j).
        one_to_nine = native.tensor(keras.ops.arange(1, 10, dtype="int32"), dtype)
        bases = native.reshape(native.tensor(low, dtype), (-1, 1)) + one_to_nine
        shape = (-1,) * len(steps.shape)
        log_kept = -native.reshape(native.total(native.log1p(on_ramp / bases), [1]), shape)
        steps = steps - native.reshape(on_ramp, shape)
    log_kept = log_kept + steps * (math.log(decay) if decay else _LOG_OF_ZERO)
    copied = native.tensor((since < 0) & (since < until), dtype)
    return native.maximum(-native.expm1(log_kept), copied)


def _check_setting(name: str, value: Any) -> None:
    if name == "average_decay":
        checks.fraction(name, value)
    elif name == "start_step" or (name == "num_updates" and value is not None):
        checks.integer(name, value)


@register
class MovingAverage(ClosedFormAverage):
    """An exponential moving average of the weights, as in TensorFlow Addons.

    Averaged weights are less noisy than the latest ones, and often evaluate better. The average
    starts at the initial weights. After update number `t`, for which `n = t - 1 - start_step`, it
    becomes:

        average = d * average + (1 - d) * weight

    Training goes on with the live weights. To use the averages, pass
    `talweg.callbacks.UseAverages()` to `fit`, or work within `with optimizer.averaged():`.
    `AveragedOptimizerWrapper` describes the other methods.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        average_decay: `d`, the share of the average that is kept at each update, in [0, 1].
        num_updates: If it is given, `d` is limited to `(1 + num_updates) / (10 + num_updates)` for
            the whole run.
        start_step: Delays the averaging by this many updates. While `n < 0`, the average is a copy
            of the weights.
        dynamic_decay: Whether to limit `d` to `(1 + n) / (10 + n)`, so that the early weights are
            soon forgotten.
        name: The wrapper's name.
        **options: `jit_compile`, which says whether the updates of the averages are compiled: True,
            False, or "auto" to do so where it pays. Also one of `clipnorm`, `clipvalue` or
            `global_clipnorm`. It is set on the wrapped optimizer, which must not clip already.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.MovingAverage(sgd, average_decay=0.9)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> with optimizer.averaged():
        ...     print(weight.numpy().round(3))
        [0.97 1.04]
    """

    def __init__(
        self,
        optimizer: Any,
        average_decay: float = 0.99,
        num_updates: int | None = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.average_decay = checks.fraction("average_decay", average_decay)
        self.num_updates = (
            None if num_updates is None else checks.integer("num_updates", num_updates)
        )
        self.start_step = checks.integer("start_step", start_step)
        self.dynamic_decay = checks.flag("dynamic_decay", dynamic_decay)

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        _check_setting(name, getattr(self, name))

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        decay = self.average_decay
        if self.num_updates is not None:
            decay = min(decay, (1 + self.num_updates) / (10 + self.num_updates))
        start = self.start_step
        return ema_share(since - start, until - start, dtype, decay, self.dynamic_decay)

    def _oldest_update(self, start: int) -> int:
        return max(start, self.start_step)


@register
class ExponentialMovingAverage(ClosedFormAverage):
    """An exponential moving average of the weights, as in the TensorFlow Model Garden.

    Use it to follow a Model Garden recipe, or to average batch-norm statistics too. Unlike
    `MovingAverage`, it starts at zero. After update number `t`, for which `n = t - start_step`, it
    becomes:

        average = d * average + (1 - d) * weight

    Training goes on with the live weights. To use the averages, pass
    `talweg.callbacks.UseAverages()` to `fit`, or work within `with optimizer.averaged():`.
    `AveragedOptimizerWrapper` describes the other methods.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        trainable_weights_only: If it is false, non-trainable weights such as batch-norm statistics
            are averaged too. That needs `talweg.callbacks.UseAverages`. In a loop of your own, call
            `follow(model)` once and `update_non_trainable()` after each step.
        average_decay: `d`, the share of the average that is kept at each update, in [0, 1].
        start_step: Delays the averaging by this many updates. While `n < 0`, the average is a copy
            of the weights.
        dynamic_decay: Whether to limit `d` to `(1 + n) / (10 + n)`, so that the early weights are
            soon forgotten.
        name: The wrapper's name.
        **options: `jit_compile`, which says whether the updates of the averages are compiled: True,
            False, or "auto" to do so where it pays. Also one of `clipnorm`, `clipvalue` or
            `global_clipnorm`. It is set on the wrapped optimizer, which must not clip already.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.ExponentialMovingAverage(
        ...     sgd, average_decay=0.5, dynamic_decay=False
        ... )
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> with optimizer.averaged():
        ...     print(weight.numpy().round(3))
        [0.35 0.7 ]
    """

    starts_at_zero = True

    def __init__(
        self,
        optimizer: Any,
        trainable_weights_only: bool = True,
        average_decay: float = 0.99,
        start_step: int = 0,
        dynamic_decay: bool = True,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.trainable_weights_only = checks.flag("trainable_weights_only", trainable_weights_only)
        self.average_decay = checks.fraction("average_decay", average_decay)
        self.start_step = checks.integer("start_step", start_step)
        self.dynamic_decay = checks.flag("dynamic_decay", dynamic_decay)

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        _check_setting(name, getattr(self, name))

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        start = self.start_step - 1
        return ema_share(
            since - start, until - start, dtype, self.average_decay, self.dynamic_decay
        )

    def _oldest_update(self, start: int) -> int:
        return max(start, self.start_step - 1)

    @property
    def averages_non_trainable(self) -> bool:
        return not self.trainable_weights_only

    def update_non_trainable(self) -> None:
        if self.trainable_weights_only:
            return
        kept, now = self._non_trainable, self._stage.now()
        since = native.zeros_like(now) + kept.updates
        share = float(self.share(since, now, "float32"))
        weights = kept.current()
        averages = kept.values or [np.zeros_like(weight) for weight in weights]
        kept.values = [a + (w - a) * share for a, w in zip(averages, weights, strict=True)]
        kept.updates = int(now)

    def swap_non_trainable(self, swapped_in: bool) -> None:
        if self.trainable_weights_only:
            super().swap_non_trainable(swapped_in)
        elif self._non_trainable.values and self._non_trainable.weights is None:
            self._notices.warn(
                "The non-trainable weights were not swapped: call `optimizer.follow(model)` first."
            )
        else:
            self._non_trainable.swap()
