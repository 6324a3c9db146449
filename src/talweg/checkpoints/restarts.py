"""Beginning an optimizer's schedules again, and keeping that in checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from talweg._core.keras_hooks import keras_private, train_function
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.notices import Notices
from talweg.backend import native
from talweg.engine.chain.rate import Rate, as_float, scheduled
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.optimizer import RuleOptimizer
from talweg.schedules.restarted import Restarted, as_given
from talweg.schedules.spanning import Span, without_length
from talweg.wrappers.clocks import RATE, Scheduled, scheduled_settings
from talweg.wrappers.nesting import innermost

Starts = Mapping[str, int]
"""For each restarted schedule of one optimizer, the count at which it began again."""

_SPENT = 0.0101  # of the peak; a little over the floor of 1% that many decays have
_SAMPLES = 8


def describe(model: Any) -> dict[str, Starts]:
    """By the optimizers' places, for those that have a restart."""
    found = {
        place: {
            key: each.schedule.start
            for key, each in _by_key(optimizer).items()
            if isinstance(each.schedule, Restarted)
        }
        for place, optimizer in optimizers_of(model).items()
    }
    return {place: starts for place, starts in found.items() if starts}


def restore(model: Any, saved: Mapping[str, Starts]) -> None:
    for place, optimizer in optimizers_of(model).items():
        _set_starts(model, optimizer, saved.get(place, {}))


def begin_again(model: Any, optimizer: Any) -> bool:
    """At the count that the optimizer has now. Returns whether it has a schedule."""
    settings = _by_key(optimizer)
    _set_starts(model, optimizer, {key: each.step for key, each in settings.items()})
    for each in settings.values():
        for inner in without_length(each.schedule):
            if span := inner._span:  # it keeps its length, until `RunLength` lays out the new run
                inner._take_span(Span(0, span.end - span.start, span.stride))
    for rule in filter(_has_own_schedule, innermost(optimizer)):
        Notices().warn(
            f"`restart_schedule` cannot restart the schedule that {type(rule).__name__} has of its "
            "own, by an argument such as `total_steps` or `decay`. Give it a schedule as "
            "`learning_rate` instead."
        )
    return bool(settings)


def go_on(model: Any, optimizer: Any, starts: Starts) -> None:
    """From where the saved optimizer was, whose counts this one has taken over."""
    _set_starts(model, optimizer, starts)
    rates = (each for each in scheduled_settings(optimizer) if each.name == RATE)
    if spent := next(filter(_is_spent, rates), None):
        name, now = type(as_given(spent.schedule)).__name__, _value(spent.schedule, spent.step)
        Notices().warn(
            f"The checkpoint's count of {spent.step:,} has spent the {name} of "
            f"{spent.owner.name!r}, which gives a rate of {now:.3g}, so training will change next "
            "to nothing. Pass `restart_schedule=True` to begin it again."
        )


def _by_key(optimizer: Any) -> dict[str, Scheduled]:
    owners = [id(each) for each in innermost(optimizer)]
    return {
        f"{owners.index(id(each.owner)) if id(each.owner) in owners else 'all'}/{each.name}": each
        for each in scheduled_settings(optimizer)
    }


def _set_starts(model: Any, optimizer: Any, starts: Starts) -> None:
    for key, (owner, name, schedule, _) in _by_key(optimizer).items():
        start = starts.get(key, 0)
        if start == (schedule.start if isinstance(schedule, Restarted) else 0):
            continue
        new = Restarted(as_given(schedule), start) if start else as_given(schedule)
        rates = (rate for each in (optimizer, owner) for rate in _rates_of(each))
        counter = keras_private.call_counter(owner)
        if name == RATE and (rate := next((r for r in rates if r.counter is counter), None)):
            rate.replace(new)  # an assignment would drop the rate's scale
        else:
            setattr(owner, name, new)
        train_function.renew(model)  # Keras's optimizers tell no compiled step


def _rates_of(optimizer: Any) -> list[Rate]:
    return optimizer._stage.rates() if isinstance(optimizer, RowAwareOptimizer) else []


def _is_spent(rate: Scheduled) -> bool:
    """Whether it stays far below its peak. `RunLength` lays out anew one that has no length."""
    count, schedule = rate.step, rate.schedule
    start = schedule.start if isinstance(schedule, Restarted) else 0
    if count <= start or without_length(schedule):
        return False
    doublings = [0, *(2**power for power in range((count - start).bit_length() + 1))]
    past = {*np.linspace(start, count, _SAMPLES).astype(int).tolist()}
    past |= {start + steps for steps in doublings if start + steps < count}
    peak = max(_value(schedule, step) for step in past)
    return all(_value(schedule, count + steps) <= _SPENT * peak for steps in doublings)


def _value(schedule: Any, step: int) -> float:
    return as_float(scheduled(schedule, native.tensor(min(step, np.iinfo("int32").max), "int32")))


def _has_own_schedule(rule: Any) -> bool:
    if not isinstance(rule, RuleOptimizer):
        return False
    one, counts = native.tensor(1.0, "float32"), (0.0, as_float(rule.iterations))
    first, now = (as_float(rule.step_rate(one, native.tensor(n, "float32"))) for n in counts)
    return first != now
