"""Noticing when something other than talweg assigns or freezes a variable, and what updates read.

Keras has no hook for this, and every loader of its own and of users ends in `variable.assign`. So
a watched variable gets a subclass of its class that reports, and is otherwise the same.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal

import keras

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, Variable, native
from talweg.backend.scopes import current_stateless_scope

_own_work: ContextVar[Literal["update", "other"] | None] = ContextVar("own_work", default=None)
_watchers: dict[int, "weakref.WeakSet[Any]"] = {}


class Watcher:
    def before_assign(self, variable: Variable, value: Tensor) -> None:
        """The variable still has its old value."""

    def before_fill(self, variable: Variable) -> None:
        """It is about to be written in place, and then assigned the value that it has."""

    def after_assign(self, variable: Variable, is_handed_back: bool) -> None:
        """`is_handed_back` says that the value is a compiled JAX step's own result."""

    def after_unseen_assign(self, variable: Variable) -> None:
        """It was assigned at some time before it could be watched."""

    def before_load(self, reports_weights: bool) -> None:
        """The optimizer's state is about to be loaded, perhaps with weights that are reported."""

    def after_load(self) -> None:
        """The optimizer's state has been loaded, from a file that had the weights too."""

    def before_freeze(self, variable: Variable, is_frozen: bool) -> None:
        """`trainable` is about to change."""


@contextmanager
def own_writes(work: Literal["update", "other"] = "other") -> Iterator[None]:
    """A scope whose assignments are not reported: an update, a swap, or something temporary."""
    token = _own_work.set(work)
    try:
        yield
    finally:
        _own_work.reset(token)


def is_own_write() -> bool:
    return _own_work.get() is not None


def note_reads(cls: Any) -> None:
    """Have each instance collect, in `_read_in_updates`, the attributes that updates read."""
    if cls.__getattribute__ is object.__getattribute__:
        cls.__getattribute__ = _noting_read


def _noting_read(self: Any, name: str) -> Any:
    if _own_work.get() == "update":
        object.__getattribute__(self, "__dict__").setdefault("_read_in_updates", set()).add(name)
    return object.__getattribute__(self, name)


def watch(variable: Variable, watcher: Watcher) -> None:
    """It lasts as long as the watcher does. A plain `tf.Variable` cannot be watched."""
    if not isinstance(variable, keras.Variable):
        return
    if keras.backend.backend() == "openvino":
        return  # it never trains, and its variables take no tensors
    if id(variable) not in _watchers:
        _watchers[id(variable)] = weakref.WeakSet()
        weakref.finalize(variable, _watchers.pop, id(variable))
        base: Any = type(variable)
        object.__setattr__(variable, "__class__", _reporting(base))
    _watchers[id(variable)].add(watcher)


def watchers_of(variable: Variable) -> list[Any]:
    return list(_watchers.get(id(variable), ()))


def announce_load(variables: Iterable[Variable], has_weights: bool) -> None:
    """Call `before_load` once on each watcher of any of these."""
    for watcher in {watcher for variable in variables for watcher in watchers_of(variable)}:
        watcher.before_load(has_weights and not is_own_write())


def report_load(variables: Iterable[Variable]) -> None:
    """Call `after_load` once on each watcher of any of these."""
    for watcher in {watcher for variable in variables for watcher in watchers_of(variable)}:
        watcher.after_load()


def _listeners(variable: Variable) -> list[Any]:
    if is_own_write() or not (watchers := watchers_of(variable)):
        return []
    return [] if native.is_within_step() or current_stateless_scope() else watchers


@contextmanager
def _reported(variable: Variable, value: Any, watchers: list[Any]) -> Iterator[None]:
    is_handed_back = not keras_private.holds_value(variable)
    with own_writes():
        if watchers and not is_handed_back:
            new = keras.ops.convert_to_tensor(value, variable.dtype)
            if tuple(new.shape) == tuple(variable.shape):  # else Keras is about to refuse it
                for watcher in watchers:
                    watcher.before_assign(variable, new)
        yield
        for watcher in watchers:
            watcher.after_assign(variable, is_handed_back)


@contextmanager
def filling(variable: Variable) -> Iterator[None]:
    """Report what the block writes into the variable's memory as an assignment."""
    watchers = _listeners(variable)
    with own_writes():
        for watcher in watchers:
            watcher.before_fill(variable)
    yield
    if watchers:
        variable.assign(native.read(variable))


@cache
def _reporting(base: Any) -> type:
    class Variable(base):
        __slots__ = ()

        def assign(self, value: Any) -> Any:
            if is_own_write() or not (watchers := _listeners(self)):
                return super().assign(value)
            value = keras.ops.convert_to_tensor(value, self.dtype)
            with _reported(self, value, watchers):
                return super().assign(value)

        def _restore_from_tensors(self, restored: dict[str, Tensor]) -> Any:
            """`tf.train.Checkpoint` goes past `assign`."""
            with _reported(self, restored["VARIABLE_VALUE"], _listeners(self)):
                return super()._restore_from_tensors(restored)

        @property
        def trainable(self) -> bool:
            return bool(super().trainable)

        @trainable.setter
        def trainable(self, value: bool) -> None:
            if bool(value) != self.trainable:
                for watcher in _listeners(self):
                    with own_writes():
                        watcher.before_freeze(self, not value)
            base.trainable.fset(self, value)

        def __reduce_ex__(self, protocol: Any) -> Any:
            # A copy is not watched, and this class has no name to be found by.
            return object.__new__, (base,), vars(self)

    return Variable
