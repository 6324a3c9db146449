"""Dynamic loss scaling at the cost of the touched rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras

from talweg._core import checks
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.epochs import EpochCounting
from talweg.engine.gradients import Pairs, scaled
from talweg.engine.state.waiting import NamedState
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.monitoring_stage import MonitoringStage
from talweg.wrappers.nesting import find
from talweg.wrappers.skip_non_finite import SkippingStage, all_finite

_FLOOR = 2.0**-14  # the least normal float16
_CEILING = 2.0**64  # reached only by gradients that vanish; the loss times this is still finite


class Scaling(NamedTuple):
    initial_scale: float
    growth_steps: int


class ScalingStage(Stage):
    """`used_initial_scale` says that the loss was multiplied by that, and not by `scale`."""

    settings: Scaling
    scale: Variable
    counter: Variable
    used_initial_scale = False

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        scale, before = native.copy(native.read(self.scale)), self.update_count()
        initial, context = self.settings.initial_scale, replace(context, has_scaler=True)
        used = native.zeros_like(scale) + initial if self.used_initial_scale else scale
        self.used_initial_scale = False
        unscaled = [(g if is_overwritten(v) else scaled(g, 1 / used), v) for g, v in pairs]
        finite = all_finite(unscaled)  # a scale below 1 can make a finite gradient overflow
        self.compiled.note_use()
        self.run_if(finite, partial(self.beneath[0].step, unscaled, context), context)
        self._move_scale(scale, finite)
        self._report_skip(~finite, is_bad=~finite & (scale <= min(1.0, initial)))
        return Outcome(self.update_count() != before)

    def _report_skip(self, is_skipped: Tensor, is_bad: Tensor) -> None:
        """A batch whose data are to blame is for a `SkipNonFinite` to count, if there is one."""
        skippers = list(_outermost_skippers(self))
        for stage in self.walk():
            if isinstance(stage, MonitoringStage):
                stage.note_scaler_skip(is_skipped & ~is_bad if skippers else is_skipped)
        for skipper in skippers:
            skipper.note_bad_batch(is_bad)

    def _move_scale(self, scale: Tensor, finite: Tensor) -> None:
        """A scale that has sunk to the floor was not the cause, and climbs back at every step.

        The counter is -1 meanwhile.
        """
        initial = self.settings.initial_scale
        floor, counter = min(1.0, initial) * _FLOOR, native.read(self.counter)
        grows = (counter < 0) | (counter + 1 >= self.settings.growth_steps)
        grown = native.minimum(scale * 2, max(_CEILING, initial))
        moved = native.where(finite, native.where(grows, grown, scale), scale / 2)
        climbs = native.where(finite, (counter < 0) & (grown < initial), scale <= floor)
        calm_steps = (counter + 1) * native.cast_like(finite & ~grows, counter)
        native.write(self.scale, native.maximum(moved, floor))
        native.write(self.counter, calm_steps - native.cast_like(climbs, counter))


def _outermost_skippers(stage: Stage) -> Iterator[SkippingStage]:
    if isinstance(stage, SkippingStage):
        yield stage
    else:
        for inner in stage.beneath:
            yield from _outermost_skippers(inner)


@register
class LossScaleOptimizer(OptimizerWrapper, keras.optimizers.LossScaleOptimizer):
    """Keras's dynamic loss scaler, made to check and unscale only the touched rows of tables.

    Use it under `mixed_float16`, where small gradients would round to 0, and where Keras's own
    scaler would make the gradients of lazy tables dense. It must be the outermost wrapper.

    `scale_loss` multiplies the loss by the scale, and `apply` divides the gradients by it. A step
    with a gradient that is not finite is skipped. `fit` calls both methods for you.

    Args:
        inner_optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        initial_scale: The number that the loss is multiplied by at first. Each step with a gradient
            that is not finite halves the scale.
        dynamic_growth_steps: The scale doubles after this many finite steps in a row. It always
            stays between `2**-14` and `2**64`.
        name: The wrapper's name.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.LossScaleOptimizer(sgd, initial_scale=2.0)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.2 ]
    """

    _stage: ScalingStage

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
    ) -> None:
        super().__init__(inner_optimizer, name)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        self.dynamic_growth_steps = checks.integer("dynamic_growth_steps", dynamic_growth_steps, 1)

    def keras_arguments(self, inner: Any) -> dict[str, Any]:
        return {"inner_optimizer": inner}

    def scale_loss(self, loss: Tensor) -> Tensor:
        # Loaded state waits for the build, which in eager mode comes only after this call.
        self._stage.used_initial_scale = not self.built and self._storage.is_waiting
        return keras.optimizers.LossScaleOptimizer.scale_loss(self, super().scale_loss(loss))

    def _stage_around(self, inner: Stage) -> Stage:
        return ScalingStage(self._supplies(), inner)

    def _configure(self) -> None:
        self._stage.settings = Scaling(self.initial_scale, self.dynamic_growth_steps)
        if self.built:
            self._stage.scale, self._stage.counter = self.dynamic_scale, self.step_counter

    def _accept_setting(self, name: str, old: Any) -> None:
        if name == "initial_scale":
            checks.positive(name, self.initial_scale)
            self._refuse_after_build(name)
        elif name == "dynamic_growth_steps":
            checks.integer(name, self.dynamic_growth_steps, minimum=1)

    def load_named_state(self, state: NamedState) -> None:
        super().load_named_state(state)
        if self.built and not 0 < float(self.dynamic_scale.numpy()) < math.inf:
            self.dynamic_scale.assign(self.initial_scale)  # release 0.1 had no bounds

    def _arguments(self) -> dict[str, Any]:
        return dict(keras.optimizers.LossScaleOptimizer.get_config(self))


@register
class EpochLossScaleOptimizer(LossScaleOptimizer):
    """A `LossScaleOptimizer` that passes `epochs` and `finish_epoch` on to an epoch clock.

    Use it under `mixed_float16` if your code reads or moves the epoch clock through the outermost
    optimizer. It must be the outermost wrapper.

    Args:
        inner_optimizer: An optimizer that has an epoch clock, such as `EpochAdam` or
            `EpochClock(optimizer)`.
        initial_scale: The number that the loss is multiplied by at first. Each step with a gradient
            that is not finite halves the scale.
        dynamic_growth_steps: The scale doubles after this many finite steps in a row. It always
            stays between `2**-14` and `2**64`.
        name: The wrapper's name.

    Example:
        >>> optimizer = talweg.optimizers.EpochLossScaleOptimizer(talweg.optimizers.EpochAdam())
        >>> optimizer.finish_epoch()
        >>> int(optimizer.inner_optimizer.epochs.numpy())
        1
    """

    def keras_arguments(self, inner: Any) -> dict[str, Any]:
        if find(inner, EpochCounting) is None:
            raise TypeError(
                "EpochLossScaleOptimizer needs an epoch clock beneath it, such as `EpochAdam` or "
                f"`EpochClock(optimizer)`. Received: inner_optimizer={inner!r}"
            )
        return super().keras_arguments(inner)

    def _clock(self) -> Any:
        return find(self, EpochCounting)

    @property
    def epochs(self) -> Variable:
        return self._clock().epochs

    @epochs.setter
    def epochs(self, value: int) -> None:
        self._clock().epochs = value

    def finish_epoch(self) -> None:
        self._clock().finish_epoch()
