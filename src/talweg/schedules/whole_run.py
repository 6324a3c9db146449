"""Schedules that are laid out over a run of known length, and then hold their last value."""

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.schedules.base import (
    CURVES,
    Schedule,
    progress,
)


@register
class OneCycle(Schedule):
    """The one-cycle policy (Smith and Topin, 2018), with the numbers of torch's `OneCycleLR`.

    It starts at `max_learning_rate / div_factor`, peaks after `pct_start` of the run, and ends
    `final_div_factor` times below its start, along a "cosine" or "linear" `curve`.
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        curve: str = "cosine",
    ) -> None:
        self.max_learning_rate = checks.non_negative("max_learning_rate", max_learning_rate)
        self.total_steps = checks.integer("total_steps", total_steps, minimum=1)
        self.pct_start = checks.fraction("pct_start", pct_start)
        self.div_factor = checks.positive("div_factor", div_factor)
        self.final_div_factor = checks.positive("final_div_factor", final_div_factor)
        self.curve = checks.choice("curve", curve, list(CURVES))

    def value(self, step: Tensor) -> Tensor:
        curve, peak = CURVES[self.curve], self.max_learning_rate
        start, turn = peak / self.div_factor, max(self.pct_start * self.total_steps - 1, 0)
        rising = curve(start, peak, progress(step, 0, turn))
        share = progress(step, turn, self.total_steps - 1 - turn)
        return native.where(step <= turn, rising, curve(peak, start / self.final_div_factor, share))


@register
class WarmupStableDecay(Schedule):
    """A linear warm-up from 0, a plateau, and a "linear" or "cosine" decay to the end rate."""

    def __init__(
        self,
        peak_learning_rate: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        end_learning_rate: float = 0.0,
        curve: str = "linear",
    ) -> None:
        self.peak_learning_rate = checks.non_negative("peak_learning_rate", peak_learning_rate)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps)
        self.stable_steps = checks.integer("stable_steps", stable_steps)
        self.decay_steps = checks.integer("decay_steps", decay_steps)
        self.end_learning_rate = checks.non_negative("end_learning_rate", end_learning_rate)
        self.curve = checks.choice("curve", curve, list(CURVES))

    def value(self, step: Tensor) -> Tensor:
        share = progress(step, self.warmup_steps + self.stable_steps, self.decay_steps)
        rate = CURVES[self.curve](self.peak_learning_rate, self.end_learning_rate, share)
        return rate * progress(step, 0, self.warmup_steps)
