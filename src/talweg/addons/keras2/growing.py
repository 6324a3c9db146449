"""Taking up variables when they are first seen, where Keras 3 knows only those of the build."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import own_writes
from talweg._core.variables import path_of, widest_dtype
from talweg.addons.keras2.methods import LegacyMethods, Variables
from talweg.backend import Tensor, Variable, native


class Growing(LegacyMethods):
    """Listed before one of talweg's optimizers. Its `build` may be called again.

    Weights and state end up in the order that a single build would have given them, so that a file
    loads into an optimizer that has seen all its variables at once.
    """

    _has_grown = False

    def build(self, variables: Iterable[Variable]) -> None:
        variables = list(variables)
        if not self.built:
            super().build(variables)
            return
        known = keras_private.built_variables(self)
        if len(variables) == len(known) and all(map(operator.is_, variables, known)):
            return
        places = [keras_private.position(self, variable) for variable in variables]
        if None not in places:
            return
        new = {id(v): v for v, place in zip(variables, places, strict=True) if place is None}
        if obstacle := self._obstacle_to_growth():
            raise ValueError(
                f"Unknown variable: {path_of(next(iter(new.values())))!r}. {type(self).__name__} "
                f"cannot take up more variables, as {obstacle}. Before the first step, call "
                "`optimizer.build` with all the variables that it will ever train."
            )
        if len(set(places) - {None}) == len(known) == len(variables) - len(new):
            # It is a model's whole list, in whose order `fit` and files will want them.
            weights = [v if p is None else known[p] for v, p in zip(variables, places, strict=True)]
        else:
            weights = [*known, *new.values()]
        with native.eagerly(), own_writes():
            keras.optimizers.Optimizer.build(self, weights)
            self._widest_dtype = widest_dtype(weights)
            self._grow(weights, list(new.values()), known)
        self._has_grown = True

    def _obstacle_to_growth(self) -> str | None:
        raise NotImplementedError

    def _grow(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        """Add state for `new`, and reorder what goes by position from `old` to `weights`."""
        raise NotImplementedError

    def _state_of_weights(self) -> list[Variable]:
        """In the order in which a single build creates it."""
        raise NotImplementedError

    @property
    def variables(self) -> list[Variable]:
        variables = super().variables
        if not self._has_grown:
            return variables
        state = self._state_of_weights()
        moved = set(map(id, state))
        first = next((place for place, v in enumerate(variables) if id(v) in moved), 0)
        rest = [variable for variable in variables if id(variable) not in moved]
        return Variables([*rest[:first], *state, *rest[first:]])

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        known = len(keras_private.built_variables(self))
        if self.built and len(trainable_variables) > known:
            raise ValueError(
                "A stateless step, such as that of `fit` on JAX, cannot take up new variables. "
                "First call `optimizer.build(model.trainable_variables)`. "
                f"Received: {len(trainable_variables)} variables, of which {known} have state"
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)
