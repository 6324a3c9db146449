"""The base of the wrappers that average weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import keras

from talweg._core.interrupts import uninterrupted
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.base import Pairs
from talweg.engine.fusion import Fusion, checked_jit_compile
from talweg.engine.gradients import TouchedRows, values_of
from talweg.engine.storage import NamedState
from talweg.wrappers.averaging.non_trainable import NonTrainableValues
from talweg.wrappers.averaging.weight_average import Average
from talweg.wrappers.base import OptimizerWrapper, unwrapped


class AveragedOptimizerWrapper(OptimizerWrapper, ABC):
    """Keeps an average of each weight beside the optimizer that trains it.

    A subclass gives `average_op`. Whether the averages are swapped in is part of the state, so
    it survives saving; a step taken while they are first swaps the live weights back.
    """

    starts_at_zero: ClassVar[bool] = False

    def __init__(
        self,
        optimizer: Any,
        name: str | None = None,
        *,
        jit_compile: bool | str = "auto",
        **clipping: float | None,
    ) -> None:
        super().__init__(optimizer, name, **clipping)
        self.jit_compile = checked_jit_compile(jit_compile)
        self._fusion = Fusion()
        self._averages: list[Average] = []
        self._non_trainable = NonTrainableValues()

    @abstractmethod
    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        """Return the new average after real update number `step` (a float; 1 is the first)."""

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        """The share in the average of a weight that stood still after update `since`."""
        raise NotImplementedError

    def lazily_averaged(self) -> list[Variable]:
        """The tables whose rows are caught up by `share` rather than given to `average_op`."""
        return []

    def quiet_tables(self) -> list[Variable]:
        return []  # a swap moves every row

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._swapped = self.add_counter("swapped")
        lazy = {id(table) for table in self.lazily_averaged()}
        self._averages = [self._add_average(v, id(v) in lazy) for v in variables]
        self._by_rows = {id(e.weight): e for e in self._averages if e.row_clocks is not None}
        self._by_steps = [entry for entry in self._averages if entry.row_clocks is None]
        for table in self.tables():
            if id(table) not in lazy:
                self._notices.slow_path(
                    table,
                    f"{type(self).__name__} averages it densely. `MovingAverage`, "
                    "`ExponentialMovingAverage` and `SWA` need not, unless a constraint or an "
                    "optimizer beneath them moves untouched rows.",
                )

    def _add_average(self, weight: Variable, is_lazy: bool) -> Average:
        entry = Average(weight, self.add_slot(weight, "average"), working_dtype(weight))
        if is_lazy:
            entry.row_clocks = self._add_integer_a_row(weight, "average_clocks")
            entry.set_clocks(self._now())
        if keras.backend.standardize_dtype(weight.dtype) != entry.dtype:
            entry.stash = self.add_variable_from_reference(weight, "stash")
        return entry

    def start_state(self) -> None:
        super().start_state()
        for entry in () if self.starts_at_zero else self._averages:
            native.write(entry.average, native.copy(entry.read_weight()))

    def _now(self) -> Tensor:
        return native.placed(self._update_count(), self._swapped)

    def apply_pairs(self, pairs: Pairs) -> None:
        pairs = self.with_table_rows(pairs)
        swapped = native.read_counter(self._swapped) > 0
        if native.has_static_shapes(self._swapped):
            swapped = native.after([values_of(gradient) for gradient, _ in pairs], swapped)
        self._swap_out(swapped)
        if lazy := self._by_rows:
            pairs = [(self._caught_up(g, lazy[id(v)]) if id(v) in lazy else g, v) for g, v in pairs]
        self.step_and_average(pairs)

    def step_and_average(self, pairs: Pairs) -> None:
        self.update_averages(self._by_steps, self.apply_inner(pairs))

    def _caught_up(self, gradient: Any, entry: Average) -> Any:
        """Catch up the rows about to change. That step is folded in at their next catch-up."""
        now = self._now()
        if isinstance(gradient, TouchedRows):
            return gradient._replace(indices=entry.catch_up_rows(gradient.indices, self.share, now))
        entry.catch_up(self.share, now)
        return gradient

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        """Follow a call of the inner optimizer, which had made `before` real updates."""
        now = self._now()

        def update() -> None:
            for entry in entries:
                step = native.tensor(now, entry.dtype)
                new = self.average_op(entry.read_weight(), native.read(entry.average), step)
                native.write(entry.average, native.copy(new))  # it may be the weight itself

        native.run_if(self._update_count() != before, update, [entry.average for entry in entries])

    @property
    def swapped(self) -> bool:
        """Whether the model holds the averages."""
        return bool(self.built and self._swapped.numpy())

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"{type(self).__name__} has no averages yet. Train first, or call "
                "`optimizer.build(model.trainable_variables)`."
            )

    def averages(self) -> list[Tensor]:
        """One tensor for each variable that the optimizer was built with, in order."""
        self._require_built()
        if self.swapped:
            return [entry.swapped_value() for entry in self._averages]
        with native.constants_in(max(entry.dtype for entry in self._averages)):
            return [entry.value(self.share, self._now()) for entry in self._averages]

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """The variable that holds a weight's "average"; while swapped, it holds the live value."""
        self._require_built()
        if name != "average":
            return self.inner_optimizer.get_slot(variable, name)
        self.settle()
        return self._averages[self.position(variable)].average

    def shadow_copy(self, model_or_weights: Any) -> None:
        """The set-up call of Addons and the Model Garden, which `build` makes needless."""
        weights = getattr(model_or_weights, "weights", model_or_weights)
        self.build([weight for weight in weights if weight.trainable])
        if weights is not model_or_weights:
            self.follow(model_or_weights)

    @property
    def has_shadow_copy(self) -> bool:
        return bool(self.built)

    def settle(self) -> None:
        super().settle()
        for entry in self._averages:
            with native.constants_in(entry.dtype):
                entry.catch_up(self.share, self._now())

    def assign_average_vars(self, variables: Iterable[Variable]) -> None:
        """Overwrite variables with their averages, for good. Those without one stay."""
        self._require_built()
        variables = list(variables)
        wanted, swapped = {id(variable) for variable in variables}, self.swapped
        self.settle()
        for entry in self._averages:
            if id(entry.weight) in wanted and swapped:
                entry.forget_live_weight()
            elif id(entry.weight) in wanted:
                native.write(entry.weight, native.copy(native.read(entry.average)))
        if not swapped:
            self._non_trainable.assign(variables)

    def swap_weights(self) -> None:
        """Exchange the weights and their averages, exactly. A second call undoes it."""
        self._require_built()
        with uninterrupted():
            swap_in, always = not self.swapped, native.read(self._swapped) >= 0
            if swap_in:
                self.settle()
                for entry in self._averages:
                    entry.fill_stash()
            native.exchange_if(always, [entry.swapped_pair() for entry in self._averages])
            self._swapped.assign(int(swap_in))
            self.swap_non_trainable(swap_in)

    def _swap_out(self, condition: Tensor) -> None:
        native.exchange_if(condition, map(Average.swapped_pair, self._averages))
        native.write_counter(self._swapped, native.zeros_like(native.read_counter(self._swapped)))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A block within which the model holds the averages."""
        was_swapped = self.swapped
        try:
            if not was_swapped:
                self.swap_weights()
            yield
        finally:
            if self.swapped != was_swapped:
                self.swap_weights()

    def end_fit(self, variables: list[Variable]) -> None:
        if not self.swapped:  # else the inner optimizer might overwrite the averages
            self.settle()  # after `fit`, anything may set the weights
            super().end_fit(variables)

    @property
    def averages_non_trainable(self) -> bool:
        return False

    def follow(self, model: Any) -> None:
        """Let swaps reach the model's non-trainable weights; `UseAverages` calls this."""
        self._non_trainable.attach(model)

    def update_non_trainable(self) -> None:
        """Average the followed non-trainable weights, if this kind of average does."""

    def keep_live_non_trainable(self) -> None:
        """While swapped, note the non-trainable weights, for the swap back to restore."""
        self._non_trainable.values = self._non_trainable.values or self._non_trainable.current()

    def swap_non_trainable(self, swapped_in: bool) -> None:
        if not swapped_in:
            self._non_trainable.swap()
        self._non_trainable.values = []

    def _state_prefix(self) -> str:
        return f"non_trainable_{len(list(unwrapped(self)))}"

    def named_state(self) -> NamedState:
        return super().named_state() | self._non_trainable.named_state(self._state_prefix())

    def load_named_state(self, state: NamedState) -> None:
        super().load_named_state(state)
        self._non_trainable.load_named_state(self._state_prefix(), state)
