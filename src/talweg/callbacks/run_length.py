"""Telling schedules the length of a `fit`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import keras

from talweg._core import keras_versions
from talweg._core.building import build_optimizer
from talweg._core.keras_hooks import train_function
from talweg._core.keras_hooks.callers import running_fit
from talweg._core.notices import Notices
from talweg.callbacks.apply_pending import applies_pending
from talweg.engine.chain.rate import as_float
from talweg.schedules.spanning import Span, SpanningSchedule, spans_within, without_length
from talweg.wrappers.clocks import Clock, schedules_of
from talweg.wrappers.nesting import unwrapped


class RunLength(keras.callbacks.Callback):
    """Tells each schedule that was given no length how many updates this `fit` will make.

    It serves `WarmupCosine`, `WarmupLinear`, `OneCycle` and `WarmupStableDecay`, in any optimizer
    of the model. It counts real updates, so it allows for gradient accumulation. Under an epoch
    clock it gives the schedule the number of epochs instead. The callback takes no arguments. If
    the data has no known length, pass `fit` a `steps_per_epoch`.

    A `fit` from epoch 0 runs through the whole schedule, even if the optimizer has trained before.
    So does a `fit` with a new optimizer, whatever its `initial_epoch`. A `fit` with an
    `initial_epoch` and an optimizer that has already trained goes on with that run, and ends the
    schedule at `epochs`.

    Example:
        Five epochs of four batches, with two batches to an update, make ten updates.

        >>> schedule = talweg.schedules.WarmupCosine(1e-3, warmup=0.1)
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(talweg.optimizers.Adam(schedule, gradient_accumulation_steps=2), "mse")
        >>> x, callbacks = np.ones((32, 1)), [talweg.callbacks.RunLength()]
        >>> history = model.fit(x, x, batch_size=8, epochs=5, callbacks=callbacks, verbose=0)
        >>> schedule.length
        10
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self._notices, self._fit_spans = Notices(), dict[SpanningSchedule, Span]()
        self._first_epoch: int | None = None
        self._has_begun = False
        if any(map(keras_versions.is_multi_optimizer, unwrapped(self.model.optimizer))):
            build_optimizer(self.model)  # it may learn its parts only from the variables
        clocks = [clock for _, clock in self._schedules()]
        if not clocks:
            self._notices.warn(
                "RunLength has nothing to set: no optimizer of the model has a schedule without a "
                "length, such as `talweg.schedules.WarmupCosine(peak_rate, warmup=0.1)`."
            )
        if not self.params.get("steps") and any(clock.updates_per_step for clock in clocks):
            raise ValueError(
                "RunLength cannot count the updates, as the data has no known length. Pass `fit` "
                "`steps_per_epoch`, or give the schedule `total_steps`."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._has_begun:  # a resumed run may have no batch left in its first epoch
            self._first_epoch = epoch
            if any(self._schedules()):
                train_function.if_fit_fails(self.model, partial(self._let_go, self.model))
                train_function.renew(self.model)  # a trace has the spans built in
            # For the callbacks that read the rate now. The clock may not be the final one yet.
            with suppress(ValueError):
                self._lay_out(epoch, batch=0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Only now has `AdvanceEpoch` set its clock, or a run been restored in mid-epoch.
        if not self._has_begun and self._first_epoch is not None:
            self._has_begun = True
            self._lay_out(self._first_epoch, batch)
            self._check_first_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for schedule, clock in self._schedules():
            now = Span(0, clock.count_after(clock.position))
            for inner, seen in spans_within(schedule, now):
                if inner._span is not None and seen.end > inner._span.end:
                    self._notices.warn(
                        f"{type(inner).__name__} has run past its {inner.length} steps, as its "
                        "optimizer makes more than the one update for each batch that RunLength "
                        f"counts on. Give the schedule `{inner._length_argument}`."
                    )

    def on_train_end(self, logs: Any = None) -> None:
        train_function.end_fit(self.model)
        self._let_go(self.model)

    def _let_go(self, model: Any) -> None:
        for schedule in self._fit_spans:
            schedule._outdate_span()
        if self._fit_spans:
            train_function.renew(model)

    def _schedules(self) -> Iterator[tuple[Any, Clock]]:
        return (pair for pair in schedules_of(self.model) if without_length(pair[0]))

    def _lay_out(self, epoch: int, batch: int) -> None:
        self._fit_spans = {}
        for schedule, clock in self._schedules():
            done, left = self._done_and_left(clock, epoch, batch)
            if clock.updates_per_step is not None and applies_pending(self):
                left += -(clock.position + left) % clock.period
            start = clock.count_at(max(clock.position - done, 0))
            end = clock.count_after(clock.position + left)
            steps_left = end - clock.count_at(clock.position)
            for inner, span in spans_within(schedule, Span(start, end, clock.stride, done + left)):
                if done and not clock.is_new and _goes_on(inner._span, span, steps_left):
                    span = inner._span or span
                if self._fit_spans.setdefault(inner, span) != span:
                    raise ValueError(
                        f"One {type(inner).__name__} is used in two places that count steps "
                        "differently. Create a schedule for each."
                    )
        for inner, span in self._fit_spans.items():
            inner._take_span(span)
            inner._is_span_current = True

    def _done_and_left(self, clock: Clock, epoch: int, batch: int) -> tuple[int, int]:
        """The parts of the run before and after this point, in the unit of the clock's position."""
        left = self.params["epochs"] - epoch
        if clock.updates_per_step is None:
            return epoch, left
        return self._batches_in(epoch) + batch, self._batches_in(left) - batch

    def _batches_in(self, epochs: int) -> int:
        """Under `steps_per_epoch`, Keras fills an epoch's last execution, as far as data lasts."""
        steps, fit = int(self.params["steps"]), running_fit(self.model)
        if fit is None or not fit.steps_per_epoch:
            return epochs * steps
        at_once = int(self.model.steps_per_execution)
        steps = math.ceil(steps / at_once) * at_once
        if not (in_a_pass := fit.batches_in_data):
            return epochs * steps
        passes, further_epochs = divmod(epochs, math.ceil(in_a_pass / steps))
        return passes * in_a_pass + further_epochs * steps

    def _check_first_epoch(self) -> None:
        for schedule, clock in self._schedules():
            if clock.updates_per_step != 1 and not as_float(
                schedule(clock.count_at(clock.position))
            ):
                self._notices.warn(
                    f"{type(schedule).__name__} sees epochs and starts at 0, so a whole epoch "
                    "trains at a rate of 0. Leave out the warm-up, or the epoch clock."
                )


def _goes_on(known: Span | None, new: Span, steps_left: int) -> bool:
    """Whether a known span is that of this very run, whose count lags by its skipped steps."""
    if known is None or (known.plan, known.stride) != (new.plan, new.stride):
        return False
    return new.end <= known.end and known.start <= max(new.end - steps_left, 0)
