"""The numbers that all variables of one update share: its rate, decay, and what `prepare` gives."""

from dataclasses import replace
from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, native
from talweg.engine.chain.context import Context
from talweg.engine.facade.released_hooks import overrides, own_stage
from talweg.engine.gradients import TouchedRows, along_rows
from talweg.engine.rule import Rule, current_value
from talweg.engine.step import (
    DECAY_SHARE,
    ENGINES_NAMES,
    FINAL_SCALE,
    RATE_SCALE,
    WEIGHT_DECAY,
    State,
    Step,
)
from talweg.engine.update.numbers import SetSteps
from talweg.engine.update.parameter import Update


def next_steps(optimizer: Any, updates: list[Update], context: Context) -> tuple[SetSteps, State]:
    """Also returns the next values of the optimizer's `scalars`."""
    dtype, count = optimizer._widest_dtype, optimizer._update_count()
    counter = keras_private.call_counter(optimizer)
    number = native.placed(native.tensor(count + 1, dtype), counter)
    rate = native.tensor(own_stage(optimizer)._get_rate(context), dtype)
    scalars = {name: native.read(variable) for name, variable in optimizer._scalars.items()}
    step = Step(optimizer.step_rate(rate, number - 1), number, count, dict(scalars))
    scales = optimizer._groups.of_sets() if optimizer._groups.members else None
    if type(optimizer).survey is not Rule.survey:
        for update in updates:
            for name, value in _surveyed(optimizer, update, step).items():
                value = native.tensor(value, dtype)
                if scales is not None:
                    value = native.where(scales[0][update.parameter.set] != 0, value, 0.0)
                scalars[name] = scalars.get(name, 0.0) + value
    decay = _weight_decay(optimizer, count, dtype)

    def scaled(rate_scale: Tensor, decay_scale: Tensor) -> Step:
        own, named = step, {RATE_SCALE: rate_scale}
        if optimizer.whole_tensor_need:
            named[FINAL_SCALE] = rate_scale
        else:
            own = replace(step, learning_rate=step.learning_rate * rate_scale)
        own = _prepared(optimizer, own, scalars, None if decay is None else decay * decay_scale)
        return replace(own, shared=own.shared | named)

    # talweg's own rules prepare for a vector of rates as they do for one.
    if scales is not None and not overrides(type(optimizer), "prepare", "decay_share"):
        vectors = scaled(*scales)
        return SetSteps.of_vectors(vectors), vectors.shared
    plain = _prepared(optimizer, step, scalars, decay)
    if scales is None:
        return SetSteps(plain), plain.shared
    return SetSteps.stacked(list(map(scaled, *map(native.unstack, scales))), dtype), plain.shared


def _prepared(optimizer: Any, step: Step, scalars: State, decay: Tensor | None) -> Step:
    step = replace(step, shared=optimizer.prepare(dict(scalars), step))
    check_names(optimizer, "prepare", "scalars", optimizer._scalars, step.shared, may_add=True)
    if taken := sorted(step.shared.keys() & ENGINES_NAMES):
        optimizer._notices.warn(
            f"`{type(optimizer).__name__}.prepare` returns {taken}, which the engine uses for "
            "weight decay and groups, and so may overwrite or act on. Choose other names."
        )
    if decay is None:
        return step
    share = optimizer.decay_share(decay, step)
    named = {WEIGHT_DECAY: decay} if share is None else {DECAY_SHARE: share}
    return replace(step, shared=step.shared | named)


def _surveyed(optimizer: Any, update: Update, step: Step) -> State:
    """A table is surveyed on its touched rows alone, as those are all that the rule sees."""
    (parameter, gradient, mask, _), ids = update, None
    if isinstance(gradient, TouchedRows):
        ids, gradient = gradient
        mask = along_rows(ids < parameter.shape[0], len(parameter.shape))
    state = parameter.read_state(ids)
    if mask is not None and (parameter.is_table or ids is not None):
        state = {name: native.where(mask, x, 0.0) for name, x in state.items()}
    own_step = replace(step.astype(parameter.dtype), traits=parameter.traits)
    return dict(optimizer.survey(gradient, state, own_step))


def _weight_decay(optimizer: Any, updates: Tensor, dtype: str) -> Tensor | None:
    decay = optimizer.weight_decay
    is_number = isinstance(decay, int | float)
    # A rule from elsewhere that decays for itself may have the plain number built in.
    if is_number and native.is_tracing() and not overrides(type(optimizer), "decay_share"):
        return optimizer._settings.number("weight_decay", float(decay), dtype)
    if decay is None or (is_number and not decay):
        return None
    return current_value(decay, updates, dtype)


def check_names(
    optimizer: Any, method: str, kind: str, wanted: Any, given: Any, may_add: bool
) -> None:
    if set(wanted) - set(given) or (set(given) - set(wanted) and not may_add):
        raise ValueError(
            f"`{type(optimizer).__name__}.{method}` must return a value for each of its "
            f"{kind}, {sorted(wanted)}. Received: {sorted(given)}"
        )
