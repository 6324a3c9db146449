"""The numbers that all variables of one update share: its rate, decay, and what `prepare` gives."""

from dataclasses import replace
from typing import NamedTuple

from talweg._core.notices import Notices
from talweg._core.subclasses import overrides
from talweg.backend import Tensor, native
from talweg.engine.gradients import TouchedRows, along_rows
from talweg.engine.rule import Rule
from talweg.engine.step import (
    DECAY_SHARE,
    ENGINES_NAMES,
    FINAL_SCALE,
    RATE_SCALE,
    WEIGHT_DECAY,
    State,
    Step,
)
from talweg.engine.update.formula import check_names
from talweg.engine.update.numbers import StepNumbers
from talweg.engine.update.parameter import Update


class Scales(NamedTuple):
    """Vectors with an entry for each set of variables."""

    rate: Tensor
    decay: Tensor


def with_survey(
    rule: Rule, step: Step, updates: list[Update], scales: Scales | None, dtype: str
) -> State:
    """The stored scalars, and the sums of what `survey` gives for the variables that move."""
    scalars = dict(step.shared)
    if type(rule).survey is Rule.survey:
        return scalars
    for update in updates:
        for name, value in _surveyed(rule, update, step).items():
            value = native.tensor(value, dtype)
            if scales is not None:
                value = native.where(scales.rate[update.parameter.set] != 0, value, 0.0)
            scalars[name] = scalars.get(name, 0.0) + value
    return scalars


def _surveyed(rule: Rule, update: Update, step: Step) -> State:
    """A table is surveyed on its touched rows alone, as those are all that the rule sees."""
    (parameter, gradient, mask, *_), ids = update, None
    if isinstance(gradient, TouchedRows):
        ids, gradient = gradient
        mask = along_rows(ids < parameter.shape[0], len(parameter.shape))
    state = parameter.read_state(ids)
    if mask is not None and (parameter.is_table or ids is not None):
        state = {name: native.where(mask, x, 0.0) for name, x in state.items()}
    own_step = replace(step.astype(parameter.dtype), traits=parameter.traits)
    return dict(rule.survey(gradient, state, own_step))


class Preparation(NamedTuple):
    """
    Attributes:
        step: Its `shared` holds the stored scalars.
        scalars: What `with_survey` gave.
    """

    rule: Rule
    step: Step
    scalars: State
    decay: Tensor | None
    notices: Notices

    def numbers(self, scales: Scales | None, dtype: str) -> tuple[StepNumbers, State]:
        """Also returns the next values of the stored scalars."""
        # talweg's own rules prepare for a vector of rates as they do for one.
        if scales is not None and not overrides(type(self.rule), "prepare", "decay_share"):
            vectors = self._scaled(*scales)
            return StepNumbers.of_vectors(vectors), vectors.shared
        plain = self._prepared(self.step, self.decay)
        if scales is None:
            return StepNumbers(plain), plain.shared
        steps = list(map(self._scaled, *map(native.unstack, scales)))
        return StepNumbers.stacked(steps, dtype), plain.shared

    def _scaled(self, rate_scale: Tensor, decay_scale: Tensor) -> Step:
        step, named = self.step, {RATE_SCALE: rate_scale}
        if self.rule.whole_tensor_need:
            named[FINAL_SCALE] = rate_scale
        else:
            step = replace(step, learning_rate=step.learning_rate * rate_scale)
        step = self._prepared(step, None if self.decay is None else self.decay * decay_scale)
        return replace(step, shared=step.shared | named)

    def _prepared(self, step: Step, decay: Tensor | None) -> Step:
        rule = self.rule
        step = replace(step, shared=rule.prepare(dict(self.scalars), step))
        check_names(rule, "prepare", "scalars", self.step.shared, step.shared, may_add=True)
        if taken := sorted(step.shared.keys() & ENGINES_NAMES):
            self.notices.warn(
                f"`{type(rule).__name__}.prepare` returns {taken}, which the engine uses for "
                "weight decay and groups, and so may overwrite or act on. Choose other names."
            )
        if decay is None:
            return step
        share = rule.decay_share(decay, step)
        named = {WEIGHT_DECAY: decay} if share is None else {DECAY_SHARE: share}
        return replace(step, shared=step.shared | named)
