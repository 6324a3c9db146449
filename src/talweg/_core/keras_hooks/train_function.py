"""The one owner of `model.train_function`, which is the step that `fit` calls."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from talweg._core.keras_hooks.callers import model_being_traced
from talweg.backend import native
from talweg.backend.protocol import CompiledSettings


class _StandIn:
    """Takes the function's place only for as long as it has something to do.

    Attributes:
        step: Keras's function, or None if that is to be made anew.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._history = model, getattr(model, "history", None)
        self.step: Callable[..., Any] | None = model.train_function
        self.around_next: Callable[..., Any] | None = None
        self.after_failed_fit: list[Callable[[], None]] = []

    def notice_new_fit(self) -> None:
        """No callback hears of a `fit` that ends by an exception. But each has its own history."""
        history = getattr(self._model, "history", None)
        if history is not self._history:
            actions, self.after_failed_fit = self.after_failed_fit, []
            self._history, self.around_next = history, None
            for action in actions:
                action()

    def __call__(self, *arguments: Any) -> Any:
        self.notice_new_fit()
        model, around, self.around_next = self._model, self.around_next, None
        if self.step is None:
            with _showing_shards(model, arguments):
                model.make_train_function(force=True)
            self.step = model.train_function
        _put(model, self if self.after_failed_fit else self.step)
        return around(self.step, *arguments) if around else self.step(*arguments)


def _put(model: Any, function: Any) -> None:
    vars(model)["train_function"] = function  # past Keras's tracking of attributes, which is slow


def _stand_in(model: Any) -> _StandIn:
    present = model.train_function
    stand_in = present if isinstance(present, _StandIn) else _StandIn(model)
    _put(model, stand_in)
    stand_in.notice_new_fit()
    return stand_in


def _showing_shards(model: Any, arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
    """Keras asks the variables how they are sharded, but JAX's `fit` has taken their values."""
    if keras.backend.backend() != "jax" or keras.distribution.distribution() is None:
        return nullcontext()
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    variables += [*model.optimizer.variables, *model.metrics_variables]
    values = [value for kind in arguments[0] for value in kind]
    scope: AbstractContextManager[Any] = keras.StatelessScope(zip(variables, values, strict=True))
    return scope


def around_next_step(model: Any, around: Callable[..., Any]) -> None:
    """Have the next step of this `fit` be `around(step, *arguments)`."""
    _stand_in(model).around_next = around


def if_fit_fails(model: Any, action: Callable[[], None]) -> None:
    """Unless `end_fit` comes first, run `action` before the first step of the next `fit`."""
    _stand_in(model).after_failed_fit.append(action)


def end_fit(model: Any) -> None:
    if isinstance(model.train_function, _StandIn):
        model.train_function.after_failed_fit.clear()


class _UntracedStep(partial[Any]):
    """JAX keeps traces by function, and takes two bound methods of one model for the same."""


def renew(model: Any) -> None:
    """Have this model's next step traced anew. All else that is compiled stays so."""
    if keras.backend.backend() == "jax":
        step = model.train_step
        vars(model)["train_step"] = _UntracedStep(
            step.func if type(step) is _UntracedStep else step
        )
    if isinstance(model.train_function, _StandIn):
        model.train_function.step = None
    elif model.train_function is not None:
        _stand_in(model).step = None


@contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """A block with a function of its own."""
    original, step = model.train_function, vars(model).get("train_step")
    _put(model, None)
    try:
        yield
    finally:
        _put(model, original)
        if vars(model).get("train_step") is not step:
            renew(model)


@dataclass(frozen=True)
class _Renewal:
    """It does not keep its model alive."""

    model: "weakref.ref[Any]"

    def __call__(self) -> None:
        if (model := self.model()) is not None:
            renew(model)


def _renewal_of_traced_step() -> _Renewal | None:
    model = model_being_traced()
    return None if model is None else _Renewal(weakref.ref(model))


def compiled_settings() -> CompiledSettings:
    """New ones, which know how to have the step of a Keras model traced anew."""
    return native.compiled_settings(_renewal_of_traced_step)
