"""Following the variables that users' functions read within a compiled JAX step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import Watcher, watch
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable, native
from talweg.backend.scopes import current_stateless_scope


class OutsideReads(Watcher):
    """JAX builds in the value of each variable that is not part of the step's state.

    So the step is traced anew when such a variable is assigned.
    """

    def __init__(self) -> None:
        self._settings = native.compiled_settings()
        self._is_built_in = False

    @contextmanager
    def noting(self) -> Iterator[bool]:
        """Yields whether what is read in the block would be built in."""
        scope = current_stateless_scope() if keras.backend.backend() == "jax" else None
        if scope is None or not native.is_tracing():
            yield False
            return
        get_current_value = scope.get_current_value

        def read(variable: Variable) -> Tensor | None:
            value = get_current_value(variable)
            if value is None:
                self._note(variable)
            return value

        scope.get_current_value = read
        try:
            yield True
        finally:
            scope.get_current_value = get_current_value

    def _note(self, variable: Variable) -> None:
        self._is_built_in = True
        self._settings.note_use()
        watch(variable, self)

    def after_assign(self, variable: Variable, is_handed_back: bool) -> None:
        if self._is_built_in and not is_handed_back:
            self._outdate(variable)

    def _outdate(self, variable: Variable) -> None:
        self._is_built_in = False
        self._settings.change("outside", None)


class _SettingReads(OutsideReads):
    def _note(self, variable: Variable) -> None:
        if not keras_private.holds_value(variable):
            raise ValueError(
                f"A setting of the optimizer reads {path_of(variable)!r}, which belongs to the "
                "model, and JAX's `fit` does not show those to an optimizer. Keep the variable "
                "outside the model, or use a schedule."
            )
        super()._note(variable)


_of_settings = _SettingReads()  # one serves all, as JAX can only forget all its traces


def followed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function or schedule that gives a setting."""
    with _of_settings.noting() as is_built_in:
        value = function(*arguments)
        return native.read(value) if is_built_in and isinstance(value, keras.Variable) else value
