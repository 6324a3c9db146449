"""The whole arithmetic of one variable's update, which every path runs: decay, rule, and after."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from talweg.backend import Tensor, native
from talweg.engine.rule import Rule
from talweg.engine.step import DECAY_SHARE, FINAL_SCALE, RATE_SCALE, State, Step, Traits
from talweg.engine.update.missed_steps import MissedSteps


class Formula(NamedTuple):
    """It is pure, so it can be traced into a row kernel, fused, or simply called."""

    rule: Rule
    is_cautious: bool
    traits: Traits
    is_lazy: bool
    catches_up: bool
    constraint: Callable[[Tensor], Tensor] | None

    def __call__(
        self, step: Step, gradient: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State]:
        step = replace(step, traits=self.traits)
        missed = MissedSteps(self.rule, step, state, self.is_cautious) if self.catches_up else None
        decayed, own_state = missed.made_up(weight) if missed else (weight, state)
        if step.decays and DECAY_SHARE in step.shared:
            decayed = decayed - decayed * step.shared[DECAY_SHARE]
        proposed, new_state = self.rule.rule(gradient, decayed, dict(own_state), step)
        if new_state.keys() != own_state.keys():
            check_names(self.rule, "rule", "slots", own_state, new_state, may_add=False)
        if self.is_cautious:
            proposed = _cautious(decayed, proposed, gradient, self.is_lazy)
        if missed:
            proposed, new_state = missed.moved_ahead(proposed, new_state)
        if FINAL_SCALE in step.shared:
            proposed = proposed + (weight - proposed) * (1 - step.shared[FINAL_SCALE])
        if self.constraint is not None:
            proposed = self.constraint(proposed)
        if (scale := step.shared.get(RATE_SCALE)) is None:
            return proposed, new_state
        is_held = scale == 0
        kept = {name: native.where(is_held, state[name], new_state[name]) for name in state}
        return native.where(is_held, weight, proposed), kept


def _cautious(weight: Tensor, proposed: Tensor, gradient: Tensor, is_lazy: bool) -> Tensor:
    """Liang et al. (2024): move only the entries that go against their gradient, but further."""
    change = weight - proposed
    agrees = native.sign(change) * native.sign(gradient) > 0
    if is_lazy:  # untouched rows and padding do not count
        rows = native.total(native.cast_like(native.nonzero_rows(gradient), weight))
        size = rows * math.prod(weight.shape[1:])
    else:
        size = math.prod(weight.shape)
    boost = size / (native.total(native.cast_like(agrees, weight)) + 1)
    # A NaN disagrees with everything, and must not be hidden by that.
    return native.where(agrees | ~native.isfinite(change), weight - change * boost, weight)


def check_names(
    rule: Rule, method: str, kind: str, wanted: State, given: State, may_add: bool
) -> None:
    if set(wanted) - set(given) or (set(given) - set(wanted) and not may_add):
        raise ValueError(
            f"`{type(rule).__name__}.{method}` must return a value for each of its "
            f"{kind}, {sorted(wanted)}. Received: {sorted(given)}"
        )
