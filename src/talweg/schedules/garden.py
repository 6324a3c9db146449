"""The Model Garden's power and step-cosine forms."""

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
    progress,
)


@register
class PowerDecay(Schedule):
    """`initial_learning_rate * max(step, 1) ** power`."""

    def __init__(self, initial_learning_rate: float, power: float = -0.5) -> None:
        self.initial_learning_rate = checks.non_negative(
            "initial_learning_rate", initial_learning_rate
        )
        self.power = checks.finite("power", power)

    def value(self, step: Tensor) -> Tensor:
        return self.initial_learning_rate * native.maximum(step, 1.0) ** self.power


@register
class PowerAndLinearDecay(PowerDecay):
    """`PowerDecay` of `step - offset`, fading to 0 over the last part of `total_decay_steps`."""

    def __init__(
        self,
        initial_learning_rate: float,
        total_decay_steps: int,
        power: float = -0.5,
        linear_decay_fraction: float = 0.1,
        offset: int = 0,
    ) -> None:
        super().__init__(initial_learning_rate, power)
        self.total_decay_steps = checks.integer("total_decay_steps", total_decay_steps)
        self.linear_decay_fraction = checks.fraction("linear_decay_fraction", linear_decay_fraction)
        self.offset = checks.integer("offset", offset)

    def value(self, step: Tensor) -> Tensor:
        step = step - self.offset
        rate, fade = super().value(step), self.total_decay_steps * self.linear_decay_fraction
        return rate * progress(self.total_decay_steps - step, 0, fade) if fade else rate


@register
class PowerDecayWithOffset(PowerDecay):
    """`pre_offset_learning_rate` up to `offset`; then `PowerDecay` from there, capped by it."""

    def __init__(
        self,
        initial_learning_rate: float,
        power: float = -0.5,
        offset: int = 0,
        pre_offset_learning_rate: float = 1e6,
    ) -> None:
        super().__init__(initial_learning_rate, power)
        self.offset = checks.integer("offset", offset)
        self.pre_offset_learning_rate = checks.non_negative(
            "pre_offset_learning_rate", pre_offset_learning_rate
        )

    def value(self, step: Tensor) -> Tensor:
        cap = self.pre_offset_learning_rate
        return native.where(
            step > self.offset, native.minimum(super().value(step - self.offset), cap), cap
        )


@register
class StepCosineDecayWithOffset(Schedule):
    """Half a cosine from each of `values` to the next, between `boundaries` of `step - offset`.

    As in the Garden, the first one takes its phase from 0, whatever the first boundary. From the
    last boundary on, where the Garden gives NaN, the last value holds.
    """

    def __init__(self, boundaries: Sequence[int], values: Sequence[float], offset: int = 0) -> None:
        self.boundaries = checked_boundaries(boundaries)
        if not self.boundaries:
            checks.reject("boundaries", boundaries, "a list of one step or more")
        rates = checked_list("values", values, len(self.boundaries))
        self.values = [checks.non_negative("values", rate) for rate in rates]
        self.offset = checks.integer("offset", offset)

    def value(self, step: Tensor) -> Tensor:
        step = step - self.offset
        rate = constant(self.values[-1], step)
        for i in reversed(range(len(self.boundaries) - 1)):
            start, end = self.boundaries[i : i + 2]
            share = (step - (start if i else 0)) / (end - start)
            rate = native.where(step < end, cosine(self.values[i], self.values[i + 1], share), rate)
        return rate
