"""The variables of a gradient transformer, which a stateless step knows nothing of."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable
from talweg.backend.scopes import current_stateless_scope
from talweg.engine.chain.outside_reads import OutsideReads


class OutsideVariables(OutsideReads):
    """A stateless step, as in JAX's `fit`, takes and returns only weights and optimizer state.

    A write to any other variable would be lost, and is refused.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._has_changed = False

    @contextmanager
    def used_by(self, transformer: Any) -> Iterator[None]:
        scope = current_stateless_scope()
        if scope is None:
            yield
            return
        add_update = scope.add_update

        def write(update: tuple[Variable, Tensor]) -> None:
            self._check_kept(update[0], scope, transformer)
            add_update(update)

        scope.add_update = write
        try:
            with self.noting():
                yield
        finally:
            scope.add_update = add_update

    def _check_kept(self, variable: Variable, scope: Any, transformer: Any) -> None:
        optimizer = self._optimizer
        # Whoever opens the outermost scope can collect all that they have put into it.
        is_collected = scope.original_scope is None and id(variable) in scope.state_mapping
        if is_collected or any(
            variable is kept
            for kept in (*optimizer.variables, *keras_private.built_variables(optimizer))
        ):
            return
        raise ValueError(
            f"The gradient transformer {transformer!r} assigns the variable {path_of(variable)!r}, "
            "which a stateless step, such as that of `fit` on JAX, would forget. Create the "
            "variable with `add_variable` of the `Transformed` optimizer. For random numbers, make "
            "the seed from `optimizer.iterations`. To log the gradient norm, use `Monitored`."
        )

    def _outdate(self, variable: Variable) -> None:
        if self._has_changed:
            self._optimizer._notices.warn(
                f"A gradient transformer reads {path_of(variable)!r}, so JAX compiles the step "
                "again whenever that is assigned. Create the variable with `add_variable` of the "
                "`Transformed` optimizer."
            )
        self._has_changed = True
        super()._outdate(variable)
