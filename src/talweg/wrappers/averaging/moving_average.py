"""Exponential moving averages, as in TensorFlow Addons and in the Model Garden."""

import math
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine.context import Context, Outcome, Pairs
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
    """An exponential moving average that starts at the initial weights, as in Addons.

    After update `t`, `average = d * average + (1 - d) * weight`, with `n = t - 1 - start_step`.

    Args:
        optimizer: Any Keras optimizer, or its name.
        average_decay: `d`, in [0, 1].
        num_updates: Caps `d`, once and for good, at `(1 + num_updates) / (10 + num_updates)`.
        start_step: While `n < 0`, the average is a copy of the weights.
        dynamic_decay: Whether to cap `d` at `(1 + n) / (10 + n)`.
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


@register
class ExponentialMovingAverage(ClosedFormAverage):
    """The Model Garden's moving average: it starts at zero, and has `n = t - start_step`.

    Args:
        optimizer: Any Keras optimizer, or its name.
        trainable_weights_only: If false, non-trainable weights such as batch-norm statistics are
            averaged too. That needs `callbacks.UseAverages` or, in a loop of your own,
            `follow(model)` once and `update_non_trainable()` after each step.
        average_decay: As for `MovingAverage`, like `start_step` and `dynamic_decay`.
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

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        if not self.trainable_weights_only and self._non_trainable.weights is None:
            self._notices.warn(
                "With trainable_weights_only=False, pass `talweg.callbacks.UseAverages()` to "
                "`fit`: without it, the non-trainable weights are not averaged."
            )
        return super()._step(pairs, context)

    @property
    def averages_non_trainable(self) -> bool:
        return not self.trainable_weights_only

    def update_non_trainable(self) -> None:
        if self.trainable_weights_only:
            return
        kept, now = self._non_trainable, self._now()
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
