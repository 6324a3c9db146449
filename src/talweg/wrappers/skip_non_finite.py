"""Skipping steps whose gradient is not finite."""

import operator
import sys
import threading
from functools import partial, reduce
from typing import Any

from talweg._core import checks
from talweg._core.keras_hooks.watching import Watcher, watch
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs, values_of
from talweg.engine.state.waiting import NamedState
from talweg.wrappers.base import OptimizerWrapper


def all_finite(pairs: Pairs) -> Tensor:
    flags = [native.all_finite(native.tensor(values_of(gradient))) for gradient, _ in pairs]
    return reduce(operator.and_, flags) if flags else native.tensor(True)


class SkippingStage(Stage):
    max_consecutive: int | None

    def __init__(
        self, supplies: Supplies, inner: Stage, skipped: Variable, consecutive: Variable
    ) -> None:
        super().__init__(supplies, inner)
        self.skipped, self.consecutive = skipped, consecutive
        self.has_scaler_above = False
        self._alarm = _Alarm(self)

    def error(self) -> FloatingPointError:
        return FloatingPointError(
            f"Training stopped: more than max_consecutive={self.max_consecutive} steps in a row "
            "had a non-finite gradient. The weights are those of the last finite step."
        )

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        limit, run = self.max_consecutive, native.copy(native.read(self.consecutive))
        before, proceed = self.update_count(), all_finite(pairs)
        if limit is not None:
            self.check_scaler(context.has_scaler)
        if limit is not None and not native.can_raise():
            proceed = proceed & (run <= limit)
            self._alarm.wait_for((context.all_state or self._state)())
        self.run_if(proceed, partial(self.pass_on, pairs, context), context)
        skip = native.cast_like(~proceed, run)
        self._count(skip, (run + 1) * skip)
        return Outcome(self.update_count() != before)

    def check_scaler(self, is_ours: bool) -> None:
        if is_ours:
            self.has_scaler_above = False  # it reports what it skips
        elif self.has_scaler_above:
            self.notices.warn(
                "Keras's loss scaler, which `mixed_float16` adds, hides the steps that it skips "
                f"from max_consecutive={self.max_consecutive}. Compile with "
                "`talweg.optimizers.LossScaleOptimizer(optimizer)` instead."
            )

    def note_bad_batch(self, is_bad: Tensor) -> None:
        run = native.read(self.consecutive)
        skip = native.cast_like(is_bad, run)
        self.has_scaler_above = False
        self._count(skip, run + skip)

    def _count(self, skip: Tensor, run: Tensor) -> None:
        native.write(self.skipped, native.read(self.skipped) + skip)
        native.write(self.consecutive, run)
        if self.max_consecutive is not None:
            # Reading both back makes a graph finish its writes before it fails.
            counted = (native.read(self.skipped) > 0) & (skip > 0)
            overrun = counted & (native.read(self.consecutive) > self.max_consecutive)
            native.raise_if(overrun, self.error(), self._alarm.has_rung.set)

    def take_overrun(self) -> bool:
        """Whether the limit is passed. If so the count starts anew, for training to go on."""
        limit = self.max_consecutive
        if is_over := limit is not None and int(self.consecutive.numpy()) > limit:
            self.consecutive.assign(0)
        self._alarm.has_rung.clear()
        return is_over


class _Alarm(Watcher):
    """Raises the error that a compiled JAX step could not, once the state is back in Keras.

    No other code of an optimizer runs within JAX's `fit` before its end.
    """

    def __init__(self, stage: SkippingStage) -> None:
        self._stage, self._last = stage, None
        self.has_rung = threading.Event()
        watch(stage.consecutive, self)

    def wait_for(self, state: list[Variable]) -> None:
        self._last = state[-1]
        watch(self._last, self)

    def after_assign(self, variable: Variable, is_handed_back: bool) -> None:
        if not (is_handed_back or self.has_rung.is_set()):
            if variable is self._stage.consecutive:
                self._stage.take_overrun()  # a stopped run is being loaded
        elif variable is self._last and not sys.exception() and self._stage.take_overrun():
            raise self._stage.error()


@register
class SkipNonFinite(OptimizerWrapper):
    """Skips each step whose gradient has a NaN or an infinity.

    Use it so that one bad batch does not ruin a run. A skipped step changes nothing but the counts
    `skipped` and `consecutive`.

    After more than `max_consecutive` such steps in a row, training stops with a
    `FloatingPointError`. In a TensorFlow graph it is an `InvalidArgumentError` with the same text.
    A step that XLA has compiled cannot raise and keep its variables. There all later steps are
    skipped too, and `fit` raises when it next can: at the end of an epoch on JAX, and at its own
    end on TensorFlow.

    Under `talweg.optimizers.LossScaleOptimizer`, skipped steps count only once the scale is down to
    1. Above that, the scaler is still searching for a scale.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        max_consecutive: How many steps in a row may be skipped. None sets no limit.
        name: The wrapper's name.

    Attributes:
        skipped: The number of skipped steps, as a variable.
        consecutive: How many of the latest steps in a row were skipped, as a variable.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.SkipNonFinite(talweg.optimizers.SGD(0.1))
        >>> optimizer.apply([keras.ops.array([3.0, np.nan])], [weight])
        >>> weight.numpy().tolist(), int(optimizer.skipped.numpy())
        ([1.0, 1.0], 1)
    """

    _stage: SkippingStage

    def __init__(
        self, optimizer: Any, max_consecutive: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        self.max_consecutive = _checked_limit(max_consecutive)
        self._counts_before_fit = (0, 0)
        self._configure()

    def _stage_around(self, inner: Stage) -> Stage:
        self.skipped = self.add_counter("skipped")
        self.consecutive = self.add_counter("consecutive")
        return SkippingStage(self._supplies(), inner, self.skipped, self.consecutive)

    def _configure(self) -> None:
        self._stage.max_consecutive = self.max_consecutive

    def _accept_setting(self, name: str, old: Any) -> None:
        _checked_limit(self.max_consecutive)

    def _set_option(self, name: str, value: Any) -> None:
        # This is all that a loss scaler ever tells the optimizer that it wraps.
        self._stage.has_scaler_above |= name == "loss_scale_factor" and value is None
        super()._set_option(name, value)

    def load_named_state(self, state: NamedState) -> None:
        super().load_named_state(state)
        self._stage.take_overrun()

    def end_fit(self, variables: list[Variable]) -> None:
        super().end_fit(variables)
        is_over, before = self._stage.take_overrun(), self._counts_before_fit
        self._counts_before_fit = int(self._stage.call_counter().numpy()), int(self.skipped.numpy())
        if is_over and not isinstance(sys.exception(), FloatingPointError):
            raise self._stage.error()
        is_unreached = before == self._counts_before_fit and self._stage.has_scaler_above
        if is_unreached and self.max_consecutive is not None and not sys.exception():
            self._stage.check_scaler(is_ours=False)
            raise FloatingPointError(
                "Keras's loss scaler let no step through in this `fit`: every gradient was "
                "non-finite. The weights are as they were."
            )


def _checked_limit(limit: Any) -> int | None:
    return None if limit is None else checks.integer("max_consecutive", limit)
