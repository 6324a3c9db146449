"""The schedules of the Object Detection API."""

from collections.abc import Sequence

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.schedules.base import (
    Schedule,
    checked_boundaries,
    checked_list,
    constant,
    cosine,
    linear,
    progress,
)


@register
class PiecewiseConstantWithWarmup(Schedule):
    """`values[i]` from `boundaries[i - 1]` on: unlike in Keras, a boundary has the new value.

    With `warmup`, the rate rises linearly from `values[0]` to `values[1]` at the first boundary.
    """

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], warmup: bool = True
    ) -> None:
        self.boundaries = checked_boundaries(boundaries, minimum=1)
        rates = checked_list("values", values, len(self.boundaries) + 1)
        self.values = [checks.non_negative("values", rate) for rate in rates]
        self.warmup = checks.flag("warmup", warmup)

    def value(self, step: Tensor) -> Tensor:
        rate = constant(self.values[0], step)
        if self.warmup and self.boundaries:
            rate = linear(rate, self.values[1], progress(step, 0, self.boundaries[0]))
        for boundary, value in zip(self.boundaries, self.values[1:], strict=True):
            rate = native.where(step < boundary, rate, value)
        return rate


@register
class CosineDecayWithHold(Schedule):
    """A linear warm-up to `learning_rate_base`, a hold, and a cosine to 0 at `total_steps`."""

    def __init__(
        self,
        learning_rate_base: float,
        total_steps: int,
        warmup_learning_rate: float = 0.0,
        warmup_steps: int = 0,
        hold_base_rate_steps: int = 0,
    ) -> None:
        self.learning_rate_base = checks.non_negative("learning_rate_base", learning_rate_base)
        self.warmup_learning_rate = checks.non_negative(
            "warmup_learning_rate", warmup_learning_rate
        )
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps)
        self.total_steps = checks.integer("total_steps", total_steps, minimum=self.warmup_steps)
        self.hold_base_rate_steps = checks.integer("hold_base_rate_steps", hold_base_rate_steps)

    def value(self, step: Tensor) -> Tensor:
        peak, held = self.learning_rate_base, self.warmup_steps + self.hold_base_rate_steps
        rising = linear(self.warmup_learning_rate, peak, progress(step, 0, self.warmup_steps))
        falling = cosine(peak, 0.0, progress(step, held, max(self.total_steps - held, 0)))
        return native.where(
            step <= self.total_steps, native.where(step <= held, rising, falling), 0.0
        )


@register
class ExponentialDecayWithBurnin(Schedule):
    """Flat for `burnin_steps`, then exponential decay from there; never below the minimum.

    A `burnin_learning_rate` of 0 stands for `initial_learning_rate`.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        decay_factor: float,
        burnin_learning_rate: float = 0.0,
        burnin_steps: int = 0,
        min_learning_rate: float = 0.0,
        staircase: bool = True,
    ) -> None:
        self.initial_learning_rate = checks.non_negative(
            "initial_learning_rate", initial_learning_rate
        )
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=1)
        self.decay_factor = checks.positive("decay_factor", decay_factor)
        self.burnin_learning_rate = checks.non_negative(
            "burnin_learning_rate", burnin_learning_rate
        )
        self.burnin_steps = checks.integer("burnin_steps", burnin_steps)
        self.min_learning_rate = checks.non_negative("min_learning_rate", min_learning_rate)
        self.staircase = checks.flag("staircase", staircase)

    def value(self, step: Tensor) -> Tensor:
        elapsed = step - self.burnin_steps
        # Not the floor of a quotient: XLA divides by multiplying, and can land just below it.
        periods = elapsed // self.decay_steps if self.staircase else elapsed / self.decay_steps
        decayed = self.initial_learning_rate * constant(self.decay_factor, step) ** periods
        burnin = self.burnin_learning_rate or self.initial_learning_rate
        return native.maximum(native.where(elapsed >= 0, decayed, burnin), self.min_learning_rate)
