"""The arithmetic of `catch_up`: what one row makes up for, before and after its rule runs."""

from talweg._core.subclasses import overrides, owner_of, per_class
from talweg.backend import Tensor, native
from talweg.engine.rule import Rule
from talweg.engine.state.debts import DECAYED_TO, FIELDS, MOVED_AHEAD, TOUCHED_AT, steps_since
from talweg.engine.step import CLOCK, DECAY_AFTER, DECAY_BEFORE, State, Step


@per_class
def has_idle(cls: type) -> bool:
    """An inherited `idle` says nothing about a `rule` that a user's subclass has replaced."""
    idle, rule = owner_of(cls, "idle"), owner_of(cls, "rule")
    is_outdated = overrides(cls, "rule") and cls.__mro__.index(rule) < cls.__mro__.index(idle)
    return vars(idle)["idle"] is not Rule.idle and not is_outdated


class MissedSteps:
    """Those of some rows, in one update.

    Momentum moves a row most in the first steps of a gap, but the row's next lookup comes before
    its next update. So a row is moved ahead as if the next gap will equal the last one, and the
    difference is made up for later.

    Args:
        stored: The rows' state, with their notes.
        is_cautious: Then a row without a gradient does not move.
    """

    def __init__(self, rule: Rule, step: Step, stored: State, is_cautious: bool) -> None:
        self.rule, self.step, self.stored, self.is_cautious = rule, step, stored, is_cautious
        self._gap = steps_since(stored[TOUCHED_AT], step.shared[CLOCK])

    def _idle(self, state: State, steps: Tensor) -> tuple[Tensor | None, State]:
        result = (
            self.rule.idle(dict(state), steps, self.step) if has_idle(type(self.rule)) else None
        )
        move, changed = result or (None, {})
        if unknown := sorted(changed.keys() - state.keys()):
            raise ValueError(
                f"`{type(self.rule).__name__}.idle` may return only its slots, {sorted(state)}. "
                f"Received: {unknown}"
            )
        return None if self.is_cautious else move, state | changed

    def made_up(self, weight: Tensor) -> tuple[Tensor, State]:
        """The weight and the rule's state, as dense updates would have left them."""
        own = {name: value for name, value in self.stored.items() if name not in FIELDS}
        move, state = self._idle(own, self._gap)
        if move is not None:
            weight = weight + (move - self._idle(own, self.stored[MOVED_AHEAD])[0])
        return weight * native.exp(self.stored[DECAYED_TO] - self.step.shared[DECAY_BEFORE]), state

    def moved_ahead(self, weight: Tensor, state: State) -> tuple[Tensor, State]:
        """From what the rule has returned to what is stored."""
        gap, shared = self._gap, self.step.shared
        move, zeros = self._idle(state, gap)[0], native.zeros_like(gap)
        return weight if move is None else weight + move, state | {
            TOUCHED_AT: zeros + (shared[CLOCK] + 1),
            MOVED_AHEAD: gap,
            DECAYED_TO: zeros + shared[DECAY_AFTER],
        }
