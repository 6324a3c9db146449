"""The one cache of what has been traced or compiled for a stage, and what it is keyed by."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

import keras
import numpy as np

Plan = TypeVar("Plan")

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 4  # of a setting's containers and attributes


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in _PLAIN and type(new) in _PLAIN and old == new)


def frozen(value: Any, depth: int = _DEEPEST) -> Any:
    """Hashable, and equal for as long as the value stays the same."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype.str, value.tobytes()
    if not depth or isinstance(value, keras.Variable | keras.Optimizer | keras.Layer):
        return _Identity(value)
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(frozen(item, depth - 1) for item in value)
    if isinstance(value, dict):
        return tuple((key, frozen(item, depth - 1)) for key, item in value.items())
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
    return _Identity(value), frozen(public, depth - 1)


class _Identity(int):
    """An `id` that keeps its object alive, so that no other object can get it."""

    def __new__(cls, value: Any) -> "_Identity":
        identity = super().__new__(cls, id(value))
        vars(identity)["value"] = value
        return identity


class Snapshot:
    """The values that a trace may have built in, by name, as they were assigned."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._plain = {name: value for name, value in values.items() if type(value) in _PLAIN}
        self._mutable = {name: value for name, value in values.items() if name not in self._plain}

    def key(self) -> Any:
        """It also changes if a list, an array or an object among them is changed in place."""
        return self._plain, frozen(self._mutable)


class Plans:
    """Which plan runs depends on the snapshot and on the step's members, never on earlier steps.

    Attributes:
        misses_in_a_row: How often `of_members` has had to plan anew since it last did not.
    """

    def __init__(self) -> None:
        self._key: Any = None
        self._by_kind: dict[Hashable, Any] = {}
        self._by_members: dict[tuple[Hashable, ...], tuple[Any, Any]] = {}
        self.misses_in_a_row = 0

    def follow(self, snapshot: Snapshot) -> None:
        """Call it at each step. It forgets all that was made for other values."""
        if (key := snapshot.key()) != self._key:
            self._key, self._by_kind, self._by_members = key, {}, {}

    def of_kind(self, kind: Hashable, make: Callable[[], Plan]) -> Plan:
        if kind not in self._by_kind:
            self._by_kind[kind] = make()
        return cast(Plan, self._by_kind[kind])

    def of_members(
        self, members: Sequence[Hashable], details: Any, make: Callable[[], Plan]
    ) -> Plan:
        """A member is in one plan at a time, so that the plans of changing sets do not pile up."""
        key = tuple(members)
        known = self._by_members.get(key)
        if known is not None and known[0] == details:
            self.misses_in_a_row = 0
            return cast(Plan, known[1])
        self.misses_in_a_row += 1
        taken = set(key)
        self._by_members = {k: v for k, v in self._by_members.items() if taken.isdisjoint(k)}
        plan = make()
        self._by_members[key] = details, plan
        return plan
