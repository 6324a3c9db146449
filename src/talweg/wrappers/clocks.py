"""The schedules that an optimizer holds, and how the count that each is given follows batches."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.engine.chain.rate import as_float, is_schedule
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.epochs import EpochCounting
from talweg.wrappers.nesting import parts_of
from talweg.wrappers.skip_non_finite import SkipNonFinite

RATE = "learning_rate"


class Clock(NamedTuple):
    """What a schedule is given, in terms of the batches that reach the outermost optimizer.

    Attributes:
        position: The batches that it has counted, with those that wait for their update.
        period: The batches in one real update.
        updates_per_step: The updates that share one step of the schedule. None if each epoch of
            `fit` is a step; `position` is in epochs then.
        stride: By how much the count rises in a step. Keras's optimizers count micro-batches.
        has_skipped: Whether a wrapper above is known to have kept a batch from it.
    """

    position: int
    period: int = 1
    updates_per_step: int | None = 1
    stride: int = 1
    has_skipped: bool = False

    @property
    def is_new(self) -> bool:
        return not (self.position or self.has_skipped)

    def count_at(self, position: int) -> int:
        """The count at the beginning of the step that the next update belongs to."""
        return position // self.period // (self.updates_per_step or 1) * self.stride

    def count_after(self, position: int) -> int:
        """The count after the last step that has had an update."""
        return math.ceil(position // self.period / (self.updates_per_step or 1)) * self.stride


class Scheduled(NamedTuple):
    """An optimizer's setting that is a schedule."""

    owner: Any
    name: str
    schedule: Any
    clock: Clock

    @property
    def step(self) -> int:
        """What the schedule is given for the next update."""
        return self.clock.count_at(self.clock.position)


def schedules_of(model: Any) -> Iterator[tuple[Any, Clock]]:
    """Those of all its optimizers, in a fixed order."""
    for optimizer in optimizers_of(model).values():
        yield from clocked_schedules(optimizer)


def clocked_schedules(optimizer: Any) -> Iterator[tuple[Any, Clock]]:
    return ((each.schedule, each.clock) for each in scheduled_settings(optimizer))


def scheduled_settings(
    optimizer: Any, period: int = 1, pending: int = 0, epochs: Clock | None = None
) -> Iterator[Scheduled]:
    """Every schedule in the optimizer and beneath it.

    Args:
        optimizer: Any Keras optimizer.
        period: The batches for one call of it, as an optimizer above may accumulate.
        pending: The batches that wait there for the next call.
        epochs: The epoch clock above it.
    """
    if isinstance(optimizer, EpochCounting):
        epochs = _epoch_clock(optimizer, period, pending)
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        for each in scheduled_settings(inner, period, pending, epochs):
            has_skipped = each.clock.has_skipped or _has_skipped(optimizer)
            yield each._replace(clock=each.clock._replace(has_skipped=has_skipped))
        return
    calls = _count(keras_private.call_counter(optimizer))
    accumulated = optimizer.gradient_accumulation_steps or 1
    updates = Clock(calls * period + pending, period * accumulated)
    for part in parts_of(optimizer):
        yield from scheduled_settings(
            part, updates.period, updates.position % updates.period, epochs
        )
    if is_schedule(rate := keras_private.learning_rate_source(optimizer)):
        stride = 1 if isinstance(optimizer, RowAwareOptimizer) else accumulated
        yield Scheduled(optimizer, RATE, rate, epochs or updates._replace(stride=stride))
    for name, setting in sorted(vars(optimizer).items()):  # such as `weight_decay`
        if name[0] != "_" and is_schedule(setting):
            yield Scheduled(optimizer, name, setting, updates)


def _epoch_clock(optimizer: EpochCounting, period: int, pending: int) -> Clock:
    epochs, updates = _count(optimizer.epochs), optimizer.steps_per_epoch
    if updates is None:
        return Clock(epochs, updates_per_step=None)
    accumulated = optimizer._stage.calls_per_update()
    calls_per_epoch = updates * accumulated
    calls = epochs * calls_per_epoch + _count(optimizer._stage.call_counter()) % calls_per_epoch
    return Clock(calls * period + pending, period * accumulated, updates)


def _has_skipped(wrapper: Any) -> bool:
    """Keras's loss scaler keeps no count, but only a skipped step lowers its scale."""
    if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
        return bool(wrapper.built and as_float(wrapper.dynamic_scale) < wrapper.initial_scale)
    return isinstance(wrapper, SkipNonFinite) and _count(wrapper.skipped) > 0


def _count(variable: Any) -> int:
    return int(keras.ops.convert_to_numpy(variable))
