"""State that is loaded into an optimizer before its build."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from talweg.backend import Variable

NamedState: TypeAlias = dict[str, Any]

EARLY_POSITIONS = "early_positions"
"""In a file: where the variables are that exist before the build, unless they all come first."""


class Level(Protocol):
    """A learning rate, as the one number of it that can be set."""

    level: float

    @property
    def is_constant(self) -> bool: ...


class WaitingState:
    """Its counters and rates apply at once, so that they read what they will be.

    What is assigned to them afterwards stands.

    Args:
        early: The optimizer's variables that exist before the build.
    """

    def __init__(self, store: Any, early: list[Variable], rates: Sequence[Level] = ()) -> None:
        self._state = {key: np.array(store[key]) for key in list(store.keys())}
        self._early, self._rates = early, rates
        self._keys = self._early_keys()
        self._before = self._values()
        for variable, key in zip(self._early, self._keys, strict=False):
            variable.assign(self._state[key])
        self._assigned: list[Any] = []
        self.note_loaded()

    def note_loaded(self) -> None:
        """Whatever changes from here on has been assigned."""
        self._loaded = self._values()

    def _early_keys(self) -> list[str]:
        """Of as many of the optimizer's first variables as the state clearly has a value for."""
        first = [self._state.get(str(position), np.ones(1)) for position in range(4)]
        kinds = "".join(value.dtype.kind for value in first if not value.shape)
        start = 4 if kinds == "ifif" and not (first[0] or first[1]) else 0  # Keras's scaler
        positions = self._state.get(EARLY_POSITIONS, range(start, start + len(self._early)))
        keys = []
        for variable, position in zip(self._early, positions, strict=False):
            value = self._state.get(str(position))
            if (
                value is None
                or value.shape
                or ("int" in variable.dtype) != (value.dtype.kind == "i")
            ):
                break
            keys.append(str(position))
        return keys

    def _values(self) -> list[Any]:
        return [*(v.numpy().copy() for v in self._early), *(r.level for r in self._rates)]

    def _put(self, values: list[Any]) -> None:
        """None leaves one as it is."""
        for target, value in zip([*self._early, *self._rates], values, strict=True):
            if value is not None and hasattr(target, "assign"):
                target.assign(value)
            elif value is not None and not target.is_constant:
                target.level = value

    def as_now(self) -> NamedState:
        """The state, with what has been assigned to its variables since it was loaded."""
        return self._state | dict(zip(self._keys, self._values(), strict=False))

    def undo(self, variables: list[Variable]) -> NamedState:
        """Put the optimizer back, in case the state does not fit, and return the state."""
        pairs = zip(self._values(), self._loaded, strict=True)
        self._assigned = [None if np.array_equal(now, loaded) else now for now, loaded in pairs]
        self._put(self._before)
        # A schedule that is assigned takes the place of the variable that held the rate.
        kept = set(map(id, variables))
        gone = [k for v, k in zip(self._early, self._keys, strict=False) if id(v) not in kept]
        keys = sorted(filter(str.isdigit, self._state), key=int)
        saved = [self._state[key] for key in keys if key not in gone]
        named = {key: value for key, value in self._state.items() if not key.isdigit()}
        return named | {str(position): value for position, value in enumerate(saved)}

    def redo_assignments(self) -> None:
        self._put(self._assigned)
