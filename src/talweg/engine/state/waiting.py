"""State that is loaded into an optimizer before its build."""

from typing import Any, TypeAlias

import numpy as np

NamedState: TypeAlias = dict[str, Any]

EARLY_POSITIONS = "early_positions"
"""In a file: where the variables are that exist before the build, unless they all come first."""


class WaitingState:
    """Its counters and rates apply at once, so that they read what they will be.

    What is assigned to them afterwards stands.
    """

    def __init__(self, optimizer: Any, state: NamedState) -> None:
        self._optimizer, self._state = optimizer, state
        self._early, self._rates = optimizer.stored_variables(), optimizer._rates()
        self._keys = self._early_keys()
        self._before = self._values()
        for variable, key in zip(self._early, self._keys, strict=False):
            variable.assign(state[key])
        optimizer.load_named_state({key: state[key] for key in state if not key.isdigit()})
        self._loaded = self._values()
        self._assigned: list[Any] = []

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

    def as_now(self) -> Any:
        """The state, with what has been assigned since it was loaded."""
        early = zip(self._keys, self._values(), strict=False)
        return (self._state | dict(early) | self._optimizer.named_state()).items()

    def undo(self) -> NamedState:
        """Put the optimizer back, in case the state does not fit, and return the state."""
        pairs = zip(self._values(), self._loaded, strict=True)
        self._assigned = [None if np.array_equal(now, loaded) else now for now, loaded in pairs]
        scales: NamedState = self._optimizer.named_state()  # a group's may have been set since
        self._put(self._before)
        # A schedule that is assigned takes the place of the variable that held the rate.
        kept = set(map(id, self._optimizer.stored_variables()))
        gone = [k for v, k in zip(self._early, self._keys, strict=False) if id(v) not in kept]
        keys = sorted(filter(str.isdigit, self._state), key=int)
        saved = [self._state[key] for key in keys if key not in gone]
        named = {key: value for key, value in self._state.items() if not key.isdigit()}
        return named | scales | {str(position): value for position, value in enumerate(saved)}

    def redo_assignments(self) -> None:
        self._put(self._assigned)
