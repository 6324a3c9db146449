"""Schedules by epoch, for any optimizer."""

from typing import Any

from talweg._core.serialization import register
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.epochs import EpochCounting
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.nesting import find


@register
class EpochClock(EpochCounting, OptimizerWrapper):
    """Gives the wrapped optimizer's schedule the number of finished epochs.

    Use it for a learning rate schedule that is written in epochs. Bias correction, as in Adam,
    still counts updates. The count is the attribute `epochs`, which can be set and is saved with
    the model.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        steps_per_epoch: The number of real updates in an epoch, after which the clock moves by
            itself. If it is None, pass `talweg.callbacks.AdvanceEpoch()` to `fit`, or call
            `finish_epoch()` yourself.
        name: The wrapper's name.

    Example:
        >>> halving = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.EpochClock(talweg.optimizers.SGD(halving))
        >>> optimizer.finish_epoch()
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.2 ]
    """

    def __init__(
        self, optimizer: Any, steps_per_epoch: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        if find(self.inner_optimizer, EpochCounting) is not None:
            raise ValueError(f"The optimizer already has an epoch clock. Received: {optimizer!r}")
        self.start_counting(steps_per_epoch)

    def _stage_around(self, inner: Stage) -> Stage:
        return inner  # `start_counting` adds the only stage that it needs
