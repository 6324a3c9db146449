"""The stage that takes each update into the averages."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import keras

from talweg._core.memory import overwrite
from talweg.backend import Tensor, Variable, kernels, native
from talweg.engine.chain.context import Context, Outcome, SharedAverages
from talweg.engine.chain.merging import standardize, why_no_kernel
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs, TouchedRows, values_of
from talweg.engine.state.following import Follower
from talweg.engine.update.plans import Plans
from talweg.engine.update.rows import warn_of_failure
from talweg.wrappers.averaging.non_trainable import NonTrainableValues
from talweg.wrappers.averaging.weight_average import Average, Share, settle_by_kernel


class Averaging(NamedTuple):
    """One kind of average; `AveragedOptimizerWrapper` describes most of these.

    Attributes:
        is_linear: Whether `share` says all about it, so that a rule may update it in its own pass.
        own_step: Takes the place of `step_and_average`, if a subclass has overridden that.
    """

    name: str
    share: Share
    update_averages: Callable[[list[Average], Tensor], None]
    is_linear: bool
    starts_at_zero: bool
    averages_non_trainable: bool
    jit_compile: bool | str
    own_step: Callable[[Pairs, Context], Outcome] | None


class AveragingStage(Stage):
    """
    Attributes:
        swapped: From the build on, a counter that is 1 while the model holds the averages.
        entries: By the `id` of their weights, and in their order.
        updates_at_start: Those made before the averages began; 0 if the averages were loaded.
    """

    settings: Averaging

    def __init__(self, supplies: Supplies, inner: Stage) -> None:
        super().__init__(supplies, inner)
        self.swapped: Variable | None = None
        self.entries: dict[int, Average] = {}
        self.non_trainable = NonTrainableValues(self.hides_live_weights)
        self.plans = Plans()
        self._follower: Follower | None = None
        self.updates_at_start = 0

    def add(self, entries: list[Average]) -> None:
        known = self.entries | {id(entry.weight): entry for entry in entries}
        self.entries = {id(weight): known[id(weight)] for weight in self.weights}
        self._by_rows = {k: e for k, e in self.entries.items() if e.row_clocks is not None}
        self._by_steps = [entry for entry in self.entries.values() if entry.row_clocks is None]
        self._by_weight = {id(entry.weight): entry.average for entry in self._by_steps}

    def start(self, new: list[Average]) -> None:
        self.restart_frozen()
        if not native.was_restored([entry.average for entry in new]):
            if self._follower is None:
                self.updates_at_start = self._updates()
            for entry in [] if self.settings.starts_at_zero else new:
                overwrite(entry.average, entry.read_weight())
        self._follower = Follower(self, self.weights, [e.copies() for e in self.entries.values()])

    def now(self) -> Tensor:
        return native.placed(self.update_count(), self.swapped)

    def _updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.update_count()))

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        if self.settings.averages_non_trainable and self.non_trainable.weights is None:
            self.notices.warn(
                "With trainable_weights_only=False, pass `talweg.callbacks.UseAverages()` to "
                "`fit`: without it, the non-trainable weights are not averaged."
            )
        self._swap_out(pairs, _not_frozen(list(self.entries.values()), context.frozen))
        if self._by_rows:
            pairs = self._with_rows_settled(pairs)
        return (self.settings.own_step or self.step_and_average)(pairs, context)

    def step_and_average(self, pairs: Pairs, context: Context) -> Outcome:
        before = self.update_count()
        outcome = self.pass_on(pairs, context, self._shared(before))
        entries = _not_frozen(self._by_steps, context.frozen)
        left = [entry for entry in entries if id(entry.average) not in outcome.written]
        self.settings.update_averages(left, before)
        return outcome

    def _shared(self, before: Tensor) -> SharedAverages | None:
        @cache
        def share(dtype: str) -> Tensor:
            since = native.placed(before, self.swapped)
            return self.settings.share(since, since + 1, dtype)

        is_linear, jit_compile = self.settings.is_linear, self.settings.jit_compile
        return SharedAverages(self._by_weight, share, jit_compile) if is_linear else None

    def _swap_out(self, pairs: Pairs, entries: list[Average]) -> None:
        """Within a step, whose gradients have read the weights."""
        swapped, readers = native.read_counter(self.swapped), []
        if native.is_tracing():
            readers = [values_of(gradient) for gradient, _ in pairs]
        native.exchange_if(swapped > 0, map(Average.swapped_pair, entries), readers)
        native.write_counter(self.swapped, native.zeros_like(swapped))

    def _with_rows_settled(self, pairs: Pairs) -> Pairs:
        """Settle the rows about to change. That step is folded in when they are next settled."""
        now, share, pairs, by_kernel = self.now(), self.settings.share, list(pairs), []
        with_kernel = self._with_kernel([w for _, w in pairs if id(w) in self._by_rows])
        for place, (gradient, weight) in enumerate(pairs):
            if (entry := self._by_rows.get(id(weight))) is None:
                continue
            gradient = standardize(gradient, weight, is_table=True)
            if not isinstance(gradient, TouchedRows):
                entry.settle(share, now)
            elif id(weight) in with_kernel:
                by_kernel.append((entry, gradient.indices))
            else:
                gradient = gradient._replace(
                    indices=entry.settle_rows(gradient.indices, share, now)
                )
            pairs[place] = gradient, weight
        settle_by_kernel(by_kernel, share, now, self.plans)
        return pairs

    def _with_kernel(self, tables: list[Variable]) -> set[int]:
        """The `id`s of those whose averages a kernel can settle."""
        obstacles = why_no_kernel(tables, self.settings.jit_compile)
        able = {id(t) for t, obstacle in zip(tables, obstacles, strict=True) if not obstacle}
        for traced in {self.entries[key].kernel() for key in able}:
            if failure := kernels.why_not_compiled(traced.program):
                warn_of_failure(failure, self.notices)
                return set()
        return able

    def settle(self, frozen: frozenset[int] = frozenset()) -> None:
        super().settle(frozen)
        for entry in _not_frozen(list(self.entries.values()), frozen):
            with native.constants_in(entry.dtype):
                entry.settle(self.settings.share, self.now())

    def settle_for_swap(self) -> None:
        super().settle()
        for entry in self.entries.values():
            with native.constants_in(entry.dtype):
                entry.settle(self.settings.share, self.now(), keeps_weights=True)

    def quiet_tables(self) -> list[Variable]:
        return []  # a swap moves every row

    def hides_live_weights(self) -> bool:
        if self.swapped is None:
            return False
        (swapped,) = native.known_values([native.read(self.swapped)])
        if swapped is None:
            raise RuntimeError(
                f"The averages of {self.settings.name} cannot be read or swapped within a "
                "compiled function. Do that before or after you call the function."
            )
        return bool(swapped)

    def follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """An average keeps its history, of the weights as they were until now."""
        entry, has_history = (
            self.entries[id(weight)],
            self._updates() not in (0, self.updates_at_start),
        )
        with native.constants_in(entry.dtype):
            if self.hides_live_weights() or not (has_history or self.settings.starts_at_zero):
                entry.restart_at(value, self.now())
            else:
                entry.settle(self.settings.share, self.now())

    def restart(self, weight: Variable) -> None:
        self.entries[id(weight)].restart_at(native.read(weight), self.now())

    def restart_frozen(self) -> None:
        if self._follower:
            self._follower.restart_frozen()


def _not_frozen(entries: list[Average], frozen: frozenset[int]) -> list[Average]:
    return [entry for entry in entries if id(entry.weight) not in frozen] if frozen else entries
