"""Schedules that are laid out over a run, whose length they may learn only from `fit`."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import keras

from talweg._core.keras_hooks import patches
from talweg._core.keras_hooks.callers import caller, running_fits
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.notices import Notices
from talweg.backend import Tensor, native
from talweg.engine.chain.rate import as_float, is_schedule
from talweg.schedules.base import Schedule

_ANY_LENGTH = 2**24  # the first value is the same in every long run


class Span(NamedTuple):
    """Where a run lies on the count that a schedule is given.

    Attributes:
        start: The count at which the run begins.
        end: The count at which it is over.
        stride: By how much the count rises for one step of the schedule.
        plan: The size of the whole `fit`, by which a resumed run is told from a changed one.
    """

    start: int
    end: int
    stride: int = 1
    plan: int = 0

    @property
    def length(self) -> int:
        return math.ceil((self.end - self.start) / self.stride)


class SpanningSchedule(Schedule):
    """A subclass gives `_given_length`, which may be None, and `_value_in_run`."""

    _length_argument = "total_steps"
    _span: Span | None = None

    def __init__(self) -> None:
        self._is_span_current = False
        self._notices, self._settings = Notices(), compiled_settings()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_settings"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _settings=compiled_settings())  # no step has traced a copy

    def _given_length(self) -> int | None:
        raise NotImplementedError

    def _value_in_run(self, step: Tensor, length: int) -> Tensor:
        raise NotImplementedError

    def _check_length(self, length: int) -> None:
        """Raise a `ValueError` if the arguments do not fit into a run of this length."""

    @property
    def length(self) -> int | None:
        """The run's steps, as given or as learnt from `fit`; None while they are unknown."""
        return self._given_length() if self._span is None else self._span.length

    def value(self, step: Tensor) -> Tensor:
        if (length := self._given_length()) is not None:
            return self._value_in_run(step, length)
        if self._span is None:
            if _is_for_an_update() or as_float(step) != 0:
                # So that the cure can be tried on it.
                if fit := next(running_fits(), None):
                    patches.hand_state_back(fit)
                raise ValueError(
                    f"{type(self).__name__} does not know the length of the run. Give the schedule "
                    "to the optimizer and pass `fit` the callback `talweg.callbacks.RunLength()`, "
                    f"or give the schedule `{self._length_argument}`."
                )
            return self._value_in_run(step, _ANY_LENGTH)
        if not self._is_span_current and _is_for_an_update():
            self._notices.warn(
                f"{type(self).__name__} keeps the length that an earlier `fit` gave it, "
                f"{self.length} steps, and stays at its last value after them. Pass every `fit` "
                "the callback `talweg.callbacks.RunLength()`."
            )
        self._settings.note_use()
        step = native.maximum(step - self._span.start, 0.0)
        return self._value_in_run(step // self._span.stride, self._span.length)

    def _take_span(self, span: Span | None) -> None:
        if span is not None:
            if span.length < 1:
                raise ValueError(f"The run ends before {type(self).__name__} has had one update.")
            self._check_length(span.length)
        if span != self._span:
            self._span = span
            self._settings.change("span", span)

    def _outdate_span(self) -> None:
        """The next step is traced anew, and so notices if no callback has renewed the span."""
        self._is_span_current = False
        self._settings.change("span", self._span)

    def get_config(self) -> dict[str, Any]:
        learnt = {} if self._span is None else {"span": list(self._span)}
        return super().get_config() | learnt

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        span = config.pop("span", None)
        schedule = super().from_config(config)
        schedule._take_span(span and Span(*span))
        return schedule


def _is_for_an_update() -> bool:
    """Keras's optimizers ask for the rate of an update just as a user asks to see it."""
    return native.is_tracing() or caller(keras.Optimizer, "apply", "stateless_apply") is not None


def without_length(schedule: Any) -> list[SpanningSchedule]:
    """The schedules in or within `schedule` that were given no length."""
    if isinstance(schedule, SpanningSchedule):
        return [schedule] if schedule._given_length() is None else []
    if not is_schedule(schedule):
        return []
    held = keras.tree.flatten(list(vars(schedule).values()))
    return [found for inner in held for found in without_length(inner)]


def spans_within(schedule: Any, span: Span) -> Iterator[tuple[SpanningSchedule, Span]]:
    """Each schedule without a length, and its part of a run that `schedule` sees as `span`."""
    if not (found := without_length(schedule)):
        return
    if isinstance(schedule, SpanningSchedule):
        yield schedule, span
    elif hasattr(schedule, "_inner_runs"):
        for inner, start, end in schedule._inner_runs(span.start, span.end):
            yield from spans_within(inner, span._replace(start=start, end=end))
    else:
        raise ValueError(
            f"talweg cannot tell which steps {type(schedule).__name__} passes on to the "
            f"{type(found[0]).__name__} within it. Give that one `{found[0]._length_argument}`."
        )


def over_a_run_of(steps: int, schedule: Any) -> Any:
    """The schedule, or if it was given no length, a copy of it that spans `steps`."""
    if not without_length(schedule):
        return schedule
    schedule = copy.deepcopy(schedule)
    for inner, span in spans_within(schedule, Span(0, steps)):
        inner._span = None
        inner._take_span(span)
        inner._is_span_current = True
    return schedule
