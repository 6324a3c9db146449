"""The variables of users' functions, which a stateless step such as JAX's knows nothing of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private, patches
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.keras_hooks.watching import Watcher, watch
from talweg._core.notices import Notices
from talweg._core.variables import path_of
from talweg.backend import Variable, native
from talweg.backend.scopes import current_stateless_scope


class _OutsideReads(Watcher):
    """JAX builds in the value of each variable that is not part of the step's state.

    So the step is traced anew when such a variable is assigned.
    """

    def __init__(self) -> None:
        self._settings = compiled_settings()
        self._is_built_in = False

    @contextmanager
    def noting(self) -> Iterator[bool]:
        """Yields whether what is read in the block would be built in."""
        scope = current_stateless_scope() if keras.backend.backend() == "jax" else None
        if scope is None or not native.is_tracing():
            yield False
            return
        with patches.noting_outside_reads(scope, self._note):
            yield True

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


class _SettingReads(_OutsideReads):
    def _note(self, variable: Variable) -> None:
        if not keras_private.holds_value(variable):
            raise ValueError(
                f"A setting of the optimizer reads {path_of(variable)!r}, which belongs to the "
                "model, and JAX's `fit` does not show those to an optimizer. Keep the variable "
                "outside the model, or use a schedule."
            )
        super()._note(variable)


_of_settings = _SettingReads()  # few steps read any, so one serves all


def followed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function or schedule that gives a setting."""
    with _of_settings.noting() as is_built_in:
        value = function(*arguments)
        return native.read(value) if is_built_in and isinstance(value, keras.Variable) else value


class TransformerVariables(_OutsideReads):
    """A stateless step, as in JAX's `fit`, takes and returns only weights and optimizer state.

    A write to any other variable would be lost, and is refused.
    """

    def __init__(self, kept: Callable[[], list[Variable]], notices: Notices) -> None:
        super().__init__()
        self._kept, self._notices = kept, notices
        self._has_changed = False

    @contextmanager
    def used_by(self, transformer: Any) -> Iterator[None]:
        scope = current_stateless_scope()
        if scope is None:
            yield
            return
        check = partial(self._check_kept, scope=scope, transformer=transformer)
        with patches.checking_writes(scope, check), self.noting():
            yield

    def _check_kept(self, variable: Variable, scope: Any, transformer: Any) -> None:
        # Whoever opens the outermost scope can collect all that they have put into it.
        is_collected = scope.original_scope is None and id(variable) in scope.state_mapping
        if is_collected or any(variable is kept for kept in self._kept()):
            return
        raise ValueError(
            f"The gradient transformer {transformer!r} assigns the variable {path_of(variable)!r}, "
            "which a stateless step, such as that of `fit` on JAX, would forget. Create the "
            "variable with `add_variable` of the `Transformed` optimizer. For random numbers, make "
            "the seed from `optimizer.iterations`. To log the gradient norm, use `Monitored`."
        )

    def _outdate(self, variable: Variable) -> None:
        if self._has_changed:
            self._notices.warn(
                f"A gradient transformer reads {path_of(variable)!r}, so JAX compiles the step "
                "again whenever that is assigned. Create the variable with `add_variable` of the "
                "`Transformed` optimizer."
            )
        self._has_changed = True
        super()._outdate(variable)
