"""The `sign_decay` schedules of PowerSign and AddSign (Bello et al., 2017)."""

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.schedules.base import (
    Schedule,
    cosine,
    progress,
)


@register
class LinearSignDecay(Schedule):
    """From 1 down to 0 at `decay_steps`."""

    def __init__(self, decay_steps: int) -> None:
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=1)

    def value(self, step: Tensor) -> Tensor:
        return 1 - progress(step, 0, self.decay_steps)


@register
class CosineSignDecay(Schedule):
    """`(1 + cos(2 * pi * num_periods * p)) / 2`, with `p` going from 0 to 1 at `decay_steps`."""

    def __init__(self, decay_steps: int, num_periods: float = 0.5) -> None:
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=1)
        self.num_periods = checks.positive("num_periods", num_periods)

    def value(self, step: Tensor) -> Tensor:
        return cosine(1.0, 0.0, 2 * self.num_periods * progress(step, 0, self.decay_steps))


@register
class RestartSignDecay(Schedule):
    """Half a cosine from 1 to 0, `num_periods` times within `decay_steps`; 0 from then on."""

    def __init__(self, decay_steps: int, num_periods: int = 1) -> None:
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=1)
        self.num_periods = checks.integer("num_periods", num_periods, minimum=1)

    def value(self, step: Tensor) -> Tensor:
        share = (self.num_periods * step) % self.decay_steps / self.decay_steps
        return native.where(step < self.decay_steps, cosine(1.0, 0.0, share), 0.0)
