"""The base of the wrappers that average weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import keras

from talweg._core.interrupts import uninterrupted
from talweg._core.keras_hooks.watching import own_writes
from talweg._core.subclasses import overrides
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.stage import Stage
from talweg.engine.facade import compat
from talweg.engine.gradients import Pairs
from talweg.engine.options import checked_jit_compile
from talweg.engine.state.following import restart_copies
from talweg.engine.state.making import add_integer_a_row
from talweg.engine.state.waiting import NamedState
from talweg.wrappers.averaging.stage import Averaging, AveragingStage
from talweg.wrappers.averaging.weight_average import Average
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.nesting import unwrapped


class AveragedOptimizerWrapper(OptimizerWrapper, ABC):
    """The base of the wrappers that keep an average of each weight.

    `MovingAverage`, `ExponentialMovingAverage`, `SWA` and `LatestAverage` get their methods from
    it. For another kind of average, subclass it and define `average_op`. The averages start at the
    weights.

    Whether the averages are swapped into the model is part of the state, so it survives saving. A
    step that is taken while they are swapped in first swaps the live weights back.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        name: The wrapper's name.
        jit_compile: Whether the updates of the averages are compiled: True, False, or "auto" to do
            so where it pays.
        **clipping: One of `clipnorm`, `clipvalue` or `global_clipnorm`. It is set on the wrapped
            optimizer, which must not clip already.

    Example:
        >>> class Halfway(talweg.optimizers.AveragedOptimizerWrapper):
        ...     def average_op(self, weight, average, step):
        ...         return (weight + average) / 2
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = Halfway(talweg.optimizers.SGD(0.1))
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> with optimizer.averaged():
        ...     print(weight.numpy().round(3))
        [0.85 1.2 ]
    """

    starts_at_zero: ClassVar[bool] = False
    _stage: AveragingStage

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
        self._non_trainable = self._stage.non_trainable

    def _stage_around(self, inner: Stage) -> Stage:
        return AveragingStage(self._supplies(), inner)

    def _configure(self) -> None:
        own_step = partial(compat.step_through, self, self._stage, self.step_and_average)
        self._stage.settings = Averaging(
            name=type(self).__name__,
            share=self.share,
            update_averages=self.update_averages,
            is_linear=self._is_linear(),
            starts_at_zero=self.starts_at_zero,
            averages_non_trainable=self.averages_non_trainable,
            jit_compile=self.jit_compile,
            own_step=own_step if overrides(type(self), "step_and_average") else None,
        )

    def _is_linear(self) -> bool:
        return False

    @property
    def _averages(self) -> list[Average]:
        return list(self._stage.entries.values())

    def _accept_setting(self, name: str, old: Any) -> None:
        if name == "jit_compile":
            checked_jit_compile(self.jit_compile)

    @abstractmethod
    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        """Return the new average of one weight. A subclass defines this.

        Args:
            weight: The weight after the update.
            average: Its average so far.
            step: The number of this real update, as a float. The first has the number 1.
        """

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        """The share in the average of a weight that stood still after update `since`."""
        raise NotImplementedError

    def _oldest_update(self, start: int) -> int | None:
        """The update whose weights the average grows from, if it is made at update `start`.

        None if those never weigh much for long, or if that is not known.
        """
        return None

    def lazily_averaged(self) -> list[Variable]:
        """The tables whose rows are settled by `share` rather than given to `average_op`."""
        return []

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._swapped = self._stage.swapped = self.add_counter("swapped")
        self._add_averages(variables)
        for table in self.tables():
            if id(table) not in map(id, self.lazily_averaged()):
                self._notices.slow_path(
                    table,
                    f"{type(self).__name__} averages it densely. `MovingAverage`, "
                    "`ExponentialMovingAverage` and `SWA` need not, unless a constraint or an "
                    "optimizer beneath them moves untouched rows.",
                )

    def _add_averages(self, weights: list[Variable]) -> list[Average]:
        lazy = {id(table) for table in self.lazily_averaged()}
        self._stage.add(entries := [self._add_average(w, id(w) in lazy) for w in weights])
        return entries

    def _add_average(self, weight: Variable, is_lazy: bool) -> Average:
        entry = Average(weight, self.add_slot(weight, "average"), working_dtype(weight))
        if is_lazy:
            entry.row_clocks = add_integer_a_row(self, weight, "average_clocks")
            if not native.was_restored([entry.row_clocks]):
                entry.set_clocks(self._stage.now())
        if keras.backend.standardize_dtype(weight.dtype) != entry.dtype:
            entry.stash = self.add_variable_from_reference(weight, "stash")
        return entry

    def start_state(self) -> None:
        super().start_state()
        self._stage.start(self._averages)

    def _keeps_live_weights(self) -> bool:
        return self.swapped or super()._keeps_live_weights()

    def step_and_average(self, pairs: Pairs) -> None:
        """A hook of release 0.1; see `engine.facade.compat`."""
        self._stage.step_and_average(self._stage.receive(pairs), self._context())

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        """Follow a call of the inner optimizer, which had made `before` real updates."""
        now = self._stage.now()

        def update() -> None:
            for entry in entries:
                step = native.tensor(now, entry.dtype)
                new = self.average_op(entry.read_weight(), native.read(entry.average), step)
                native.write(entry.average, native.copy(new))  # it may be the weight itself

        native.run_if(
            self._stage.update_count() != before, update, [entry.average for entry in entries]
        )

    @property
    def swapped(self) -> bool:
        """Whether the model holds the averages."""
        return self._stage.hides_live_weights()

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"{type(self).__name__} has no averages yet. Train first, or call "
                "`optimizer.build(model.trainable_variables)`."
            )

    def averages(self) -> list[Tensor]:
        """One tensor for each variable that the optimizer was built with, in order."""
        self._require_built()
        self._stage.restart_frozen()
        if self.swapped:
            return [entry.swapped_value() for entry in self._averages]
        with native.constants_in(self._widest_dtype):
            return [entry.value(self.share, self._stage.now()) for entry in self._averages]

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """Return the variable that holds a weight's average, or another piece of its state.

        Args:
            variable: One of the weights that the optimizer was built with.
            name: "average" for the average. While the averages are swapped in, that variable holds
                the live value. Any other name is passed on to the wrapped optimizer.
        """
        self._require_built()
        if name != "average":
            return self.inner_optimizer.get_slot(variable, name)
        self._bring_up_to_date()
        return self._averages[self._position(variable)].average

    def shadow_copy(self, model_or_weights: Any) -> None:
        """Create the averages, as code for Addons and the Model Garden does.

        New code need not call it, because `build` and the first update do the same.

        Args:
            model_or_weights: A model, or a list of its weights.
        """
        weights = getattr(model_or_weights, "weights", model_or_weights)
        self.build([weight for weight in weights if weight.trainable])
        if weights is not model_or_weights:
            self.follow(model_or_weights)

    @property
    def has_shadow_copy(self) -> bool:
        return bool(self.built)

    def _bring_up_to_date(self, for_swap: bool = False) -> None:
        stage = self._stage
        stage.restart_frozen()
        with own_writes():
            (
                stage.settle_for_swap
                if for_swap and stage.outside is stage
                else stage.outside.settle
            )()

    def assign_average_vars(self, variables: Iterable[Variable]) -> None:
        """Overwrite variables with their averages, for good.

        Args:
            variables: The variables to overwrite, such as `model.weights`. Those that have no
                average stay as they are.
        """
        self._require_built()
        variables = list(variables)
        wanted, swapped = {id(variable) for variable in variables}, self.swapped
        self._bring_up_to_date()
        for entry in self._averages:
            if id(entry.weight) in wanted and swapped:
                self._keep_average(entry)
            elif id(entry.weight) in wanted:
                entry.weight.assign(native.copy(native.tensor(entry.average, entry.weight.dtype)))
        if not swapped:
            self._non_trainable.assign(variables)

    def swap_weights(self) -> None:
        """Exchange the weights and their averages, exactly. A second call undoes it."""
        self._require_built()
        with uninterrupted(), own_writes():
            swap_in, always = not self.swapped, native.read(self._swapped) >= 0
            if swap_in:
                self._bring_up_to_date(for_swap=True)
                for entry in self._averages:
                    entry.fill_stash()
            native.exchange_if(always, [entry.swapped_pair() for entry in self._averages])
            self._swapped.assign(int(swap_in))
            self.swap_non_trainable(swap_in)

    def _keep_average(self, entry: Average) -> None:
        """While swapped, make the average the weight that training goes on from."""
        with own_writes():
            entry.forget_live_weight()
        restart_copies(entry.weight, but_for=self._stage)

    def _swap_out_to_train(self) -> None:
        """A weight that was frozen while it held its average stays as it is, as in a step."""
        if self.swapped:
            for entry in self._averages:
                if not entry.weight.trainable:
                    self._keep_average(entry)
            self.swap_weights()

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
            self._bring_up_to_date()  # for whoever writes to the weights past `assign`
            super().end_fit(variables)

    @property
    def averages_non_trainable(self) -> bool:
        return False

    def follow(self, model: Any) -> None:
        """Let swaps reach a model's non-trainable weights. `UseAverages` calls this for you.

        Args:
            model: The model that this optimizer trains.
        """
        self._non_trainable.attach(model, but_for=[entry.weight for entry in self._averages])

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
