"""Taking up variables when they are first seen, where Keras 3 knows only those of the build.

Weights and state end up in the order that a single build would have given them, so that a file
loads into an optimizer that has seen all its variables at once.
"""

import operator
from typing import Generic, TypeVar

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import own_writes
from talweg._core.variables import path_of
from talweg.backend import Variable, native
from talweg.engine import RuleOptimizer
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.lookahead import Lookahead

Grown = TypeVar("Grown", bound=RowAwareOptimizer)


class Growth(Generic[Grown]):
    """Held by an optimizer whose `build` may be called again."""

    def __init__(self, optimizer: Grown) -> None:
        self._optimizer, self._has_grown = optimizer, False

    def obstacle(self) -> str | None:
        """By default that of a wrapper, which grows if the optimizer within it does."""
        inner = self._optimizer.inner_optimizer
        if isinstance(growth := getattr(inner, "_growth", None), Growth):
            return growth.obstacle()
        return f"the {type(inner).__name__} within it is not from `talweg.addons`"

    def _add_state(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        """Add state for `new`, and reorder what goes by position from `old` to `weights`."""
        raise NotImplementedError

    def _state_of_weights(self) -> list[Variable]:
        """In the order in which a single build creates it."""
        raise NotImplementedError

    def take_up(self, variables: list[Variable]) -> None:
        optimizer, known = self._optimizer, keras_private.built_variables(self._optimizer)
        if len(variables) == len(known) and all(map(operator.is_, variables, known)):
            return
        places = [keras_private.position(optimizer, variable) for variable in variables]
        new = {id(v): v for v, place in zip(variables, places, strict=True) if place is None}
        if not new:
            return
        if obstacle := self.obstacle():
            raise ValueError(
                f"Unknown variable: {path_of(next(iter(new.values())))!r}. "
                f"{type(optimizer).__name__} cannot take up more variables, as {obstacle}. Before "
                "the first step, call `optimizer.build` with all the variables that it will ever "
                "train."
            )
        if len(set(places) - {None}) == len(known) == len(variables) - len(new):
            # It is a model's whole list, in whose order `fit` and files will want them.
            weights = [v if p is None else known[p] for v, p in zip(variables, places, strict=True)]
        else:
            weights = [*known, *new.values()]
        with native.eagerly(), own_writes():
            optimizer._register(weights)
            self._add_state(weights, list(new.values()), known)
        self._has_grown = True

    def in_order(self, variables: list[Variable]) -> list[Variable]:
        if not self._has_grown:
            return variables
        state = self._state_of_weights()
        moved = set(map(id, state))
        first = next((place for place, v in enumerate(variables) if id(v) in moved), 0)
        rest = [variable for variable in variables if id(variable) not in moved]
        return [*rest[:first], *state, *rest[first:]]


class RuleGrowth(Growth[RuleOptimizer]):
    def obstacle(self) -> str | None:
        if self._optimizer.use_ema or self._optimizer.gradient_accumulation_steps:
            return "it has `use_ema` or `gradient_accumulation_steps`"
        return None

    def _add_state(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        optimizer, seen = self._optimizer, [*old, *new]
        stage, exclusions = optimizer._rule_stage, optimizer._exclusions
        optimizer._adopt(new)
        exclusions.positions = [optimizer._position(seen[place]) for place in exclusions.positions]
        stage.parameters = {id(weight): stage.parameters[id(weight)] for weight in weights}
        optimizer._adopt([])  # groups and traits go by position
        stage.watch_tables()

    def _state_of_weights(self) -> list[Variable]:
        parameters = self._optimizer._parameters
        slots = [parameter.slots for parameter in parameters]
        ordered = [slots[place][name] for place, name in self._optimizer._in_stored_order(slots)]
        return ordered + [v for p in parameters if p.debts for v in (p.debts.notes, p.debts.totals)]


class LookaheadGrowth(Growth[Lookahead]):
    def _add_state(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        optimizer, stage = self._optimizer, self._optimizer._stage
        optimizer.inner_optimizer.build(weights)
        slow = stage.slow | {id(weight): optimizer.add_slot(weight, "slow") for weight in new}
        stage.slow = {id(weight): slow[id(weight)] for weight in weights}
        stage.start(new)

    def _state_of_weights(self) -> list[Variable]:
        return list(self._optimizer._stage.slow.values())


class AverageGrowth(Growth[AveragedOptimizerWrapper]):
    def obstacle(self) -> str | None:
        with native.eagerly():
            return "its averages are swapped in" if self._optimizer.swapped else super().obstacle()

    def _add_state(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        self._optimizer.inner_optimizer.build(weights)
        self._optimizer._stage.start(self._optimizer._add_averages(new))

    def _state_of_weights(self) -> list[Variable]:
        return [copy for entry in self._optimizer._averages for copy in entry.copies()]
