"""`exclude_from_weight_decay`, which is a list of patterns in Addons, and a method in Keras 3."""

from collections import UserList
from collections.abc import Callable
from functools import partial
from typing import Any

from talweg._core import checks


class PatternsOrMethod:
    """It reads as a list that can be called. The patterns are kept as `_<name>_argument`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return getattr(super(self._owner, owner), self._name, self)
        patterns = _CallablePatterns(vars(instance).get(f"_{self._name}_argument"))
        patterns.method = getattr(super(self._owner, instance), self._name)
        patterns.assign = partial(self.__set__, instance)
        return patterns

    def __set__(self, instance: Any, patterns: Any) -> None:
        setattr(instance, f"_{self._name}_argument", checks.patterns(self._name, patterns))


def _then_assigning(change: Any) -> Any:
    def changed(self: "_CallablePatterns", *arguments: Any) -> Any:
        result = change(self, *arguments)
        if self.assign is not None:  # a slice or a sum is a list of its own
            self.assign(self.data)
        return result

    return changed


class _CallablePatterns(UserList[str]):
    """What is changed in place is assigned."""

    method: Callable[..., None]
    assign: Callable[[list[str]], None] | None = None

    append, extend, insert = map(
        _then_assigning, (UserList.append, UserList.extend, UserList.insert)
    )
    remove, pop, clear = map(_then_assigning, (UserList.remove, UserList.pop, UserList.clear))
    __setitem__, __delitem__ = map(_then_assigning, (UserList.__setitem__, UserList.__delitem__))

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.method(*arguments, **keywords)
