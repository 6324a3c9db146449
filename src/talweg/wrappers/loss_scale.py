"""Dynamic loss scaling at the cost of the touched rows."""

from collections.abc import Sequence
from typing import Any

import keras

from talweg._core import checks
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.base import Pairs
from talweg.engine.epochs import EpochCounting
from talweg.engine.gradients import scaled
from talweg.wrappers.base import OptimizerWrapper, find
from talweg.wrappers.skip_non_finite import all_finite


@register
class LossScaleOptimizer(OptimizerWrapper, keras.optimizers.LossScaleOptimizer):
    """Keras's loss scaler, checking and unscaling only touched rows. It goes outermost.

    Args:
        inner_optimizer: Any Keras optimizer, or its name.
        initial_scale: What the loss is first multiplied by. A non-finite gradient halves it.
        dynamic_growth_steps: The scale doubles after so many finite steps in a row.
    """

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
        self._used_initial_scale = False

    def keras_arguments(self, inner: Any) -> dict[str, Any]:
        return {"inner_optimizer": inner}

    def scale_loss(self, loss: Tensor) -> Tensor:
        # Loaded state waits for the build, which in eager mode comes only after this call.
        self._used_initial_scale = not self.built and self._storage.is_waiting
        return keras.optimizers.LossScaleOptimizer.scale_loss(self, super().scale_loss(loss))

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        # The plain one, which calls `apply`; that of Keras's scaler has its own, dense, step.
        return keras.optimizers.Optimizer.stateless_apply(
            self, optimizer_variables, grads, trainable_variables
        )

    def apply_pairs(self, pairs: Pairs) -> None:
        pairs = self.with_table_rows(pairs)
        finite = all_finite(pairs)
        scale, calm_steps = native.read(self.dynamic_scale), native.read(self.step_counter) + 1
        used = native.zeros_like(scale) + self.initial_scale if self._used_initial_scale else scale
        self._used_initial_scale = False
        unscaled = [(g if is_overwritten(v) else scaled(g, 1 / used), v) for g, v in pairs]

        def step() -> None:
            self.apply_inner(unscaled)

        self.run_if(finite, step)
        grows = calm_steps >= self.dynamic_growth_steps
        next_scale = native.where(finite, native.where(grows, scale * 2, scale), scale / 2)
        native.write(self.dynamic_scale, next_scale)
        native.write(self.step_counter, calm_steps * native.cast_like(finite & ~grows, calm_steps))

    def get_config(self) -> dict[str, Any]:
        return dict(keras.optimizers.LossScaleOptimizer.get_config(self))


@register
class EpochLossScaleOptimizer(LossScaleOptimizer):
    """`LossScaleOptimizer` around an epoch clock, whose `epochs` and `finish_epoch` it forwards."""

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
