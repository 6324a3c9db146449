"""An optimizer's part of a Keras weights file."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import own_writes, report_load, watchers_of
from talweg._core.notices import Notices
from talweg._core.variables import path_of
from talweg.backend import Variable, native, processes
from talweg.engine.state import rounding
from talweg.engine.state.debts import without_catch_up
from talweg.engine.state.frozen import (
    FROZEN_POSITIONS,
    FROZEN_WEIGHTS,
    describe_frozen,
    without_places,
)
from talweg.engine.state.waiting import EARLY_POSITIONS, Level, NamedState, WaitingState
from talweg.store.formats.hashing import row_hashes

# Keras's scaler stores four numbers of its own, and then the inner optimizer's variables.
_SCALER_LOST = (
    "The optimizer was saved inside the loss scaler that Keras adds under `mixed_float16`. Its "
    "state is loaded, but that scaler is gone: set the global policy before loading, or compile "
    "with `talweg.optimizers.LossScaleOptimizer`, which is saved with the model."
)
_CHECKSUMS = "weight_checksums"  # of the weights that the state's copies belong to
_UNKNOWN = -1  # the checksum of a weight that no process has whole
_APART = "saved_apart"  # from the weights, which then may be set before or after it is loaded


class Stored(Protocol):
    """What `Storage` asks of an optimizer."""

    built: bool

    def stored_variables(self) -> list[Variable]: ...

    def named_state(self) -> NamedState: ...

    def load_named_state(self, state: NamedState) -> None: ...


class Storage:
    """Writes variables under "0", "1", ... as Keras does, and named state beside them.

    State that is loaded before the build waits for it.
    """

    def __init__(self, optimizer: Stored, notices: Notices) -> None:
        self._optimizer, self._notices = optimizer, notices
        self.before_build: list[Variable] = []
        self._waiting: WaitingState | None = None
        self._is_saving_apart = False

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    def save(self, store: Any, keeps_live_weights: bool) -> None:
        takes_variables = getattr(store, "takes_variables", False)  # a checkpoint's needs no copies
        if self._waiting:
            state = self._waiting.as_now() | self._optimizer.named_state()
        else:
            state = dict(self._state(keeps_live_weights))
        for key, value in state.items():
            is_copied = isinstance(value, keras.Variable) and not takes_variables
            if key != _APART:
                store[key] = value.numpy() if is_copied else value
        if self._is_saving_apart:
            store[_APART] = np.asarray(True)

    @contextmanager
    def saving_apart(self) -> Iterator[None]:
        self._is_saving_apart = True
        try:
            yield
        finally:
            self._is_saving_apart = False

    def _state(self, keeps_live_weights: bool) -> Iterator[tuple[str, Any]]:
        optimizer, variables = self._optimizer, self._optimizer.stored_variables()
        for position, variable in enumerate(variables):
            yield str(position), variable
        yield from optimizer.named_state().items()
        early = set(map(id, self.before_build))
        positions = [place for place, variable in enumerate(variables) if id(variable) in early]
        if positions != list(range(len(positions))):
            yield EARLY_POSITIONS, np.asarray(positions)
        if optimizer.built:
            yield from describe_frozen(keras_private.built_variables(optimizer), variables).items()
        if keeps_live_weights:
            yield _CHECKSUMS, np.asarray(_checksums(keras_private.built_variables(optimizer)))

    def load(self, store: Any, rates: Sequence[Level]) -> None:
        """Load what fits as a whole."""
        keys, early = list(store.keys()), self._optimizer.stored_variables()
        self._waiting = None
        if isinstance(store, dict):  # not from a file of Keras's, which has the weights too
            store = store | {_APART: np.asarray(True)}
        if self._optimizer.built or sum(map(str.isdigit, keys)) <= len(early):
            self._assign(store)
            return
        self._waiting = WaitingState(store, early, rates)
        self._load_named_state(store)
        self._waiting.note_loaded()

    def finish_loading(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        scales = self._optimizer.named_state()  # a group's may have been set since the load
        state = waiting.undo(self._optimizer.stored_variables()) | scales
        if self._assign(state) and _CHECKSUMS in state and _APART not in state:
            weights = keras_private.built_variables(self._optimizer)
            stored = state[_CHECKSUMS]
            if len(stored) > len(weights):
                stored = without_places(stored, state.get(FROZEN_WEIGHTS, []))
            checksums = zip(weights, stored, _checksums(weights), strict=False)
            for weight, saved, now in checksums:
                if saved != now and _UNKNOWN not in (saved, now):
                    for watcher in watchers_of(weight):
                        watcher.after_unseen_assign(weight)
        waiting.redo_assignments()

    def _load_named_state(self, store: Any) -> None:
        names = [key for key in list(store.keys()) if not key.isdigit()]
        self._optimizer.load_named_state({name: np.array(store[name]) for name in names})

    def _assign(self, store: Any) -> bool:
        keys, variables = list(store.keys()), self._optimizer.stored_variables()
        read = getattr(store, "lazily", store.__getitem__)  # a checkpoint's reads it when needed
        saved = [read(str(position)) for position in range(sum(map(str.isdigit, keys)))]
        if saved and len(saved) == len(self.before_build) and not np.any(saved[0]):
            variables = self.before_build  # it was saved before its first step
        frozen = store[FROZEN_POSITIONS] if FROZEN_POSITIONS in keys else []
        # `catch_up` can be turned on for a run that was saved without it.
        for filled in (variables, without_catch_up(variables)):
            if (values := _fitting(saved, frozen, filled)) is not None:
                break
        else:
            self._notices.warn(
                "The saved optimizer state was not loaded, as it does not fit: "
                f"{_difference(saved, variables)}"
            )
            return False
        by_variable = dict(zip(map(id, filled), values[len(values) - len(filled) :], strict=True))
        with nullcontext() if _APART in keys else own_writes():
            for variable in variables:
                if (value := by_variable.get(id(variable))) is None:
                    value = np.zeros(variable.shape, variable.dtype)
                variable.assign(rounding.converted(value, variable.dtype))
        if _APART not in keys:
            report_load(variables)
        self._load_named_state(store)
        if len(values) > len(filled):
            self._notices.warn(_SCALER_LOST)
        return True


def _checksums(weights: list[Variable]) -> list[int]:
    return [_checksum(weight) for weight in weights]


def _checksum(weight: Variable) -> int:
    """Through the rows' hashes, which are several times quicker than a CRC of the bytes."""
    try:
        if processes.shards(x := native.read(weight), path_of(weight)):
            return _UNKNOWN
    except NotImplementedError:  # Keras's own files can hold it all the same
        return _UNKNOWN
    rows = native.host_bytes(x).reshape(max((*x.shape, 1)[0], 1), -1)
    return zlib.crc32(row_hashes(rows).data)


def _fitting(saved: list[Any], frozen: Any, variables: list[Variable]) -> list[Any] | None:
    """The values for these variables, after four of Keras's scaler if it has stored them."""
    of_trainable = without_places(saved, frozen)
    saved = of_trainable if len(of_trainable) == len(variables) else saved
    has_scaler = not any(x.shape for x in saved[:4]) and len(saved) == len(variables) + 4
    return None if _difference(saved[4 * has_scaler :], variables) else saved


def _difference(saved: list[Any], variables: list[Variable]) -> str | None:
    shapes = [tuple(value.shape) for value in saved]
    if len(shapes) != len(variables):
        return f"it has {len(shapes)} variables, and the optimizer has {len(variables)}."
    for shape, variable in zip(shapes, variables, strict=True):
        if shape != tuple(variable.shape):
            return f"it has shape {shape} for {path_of(variable)!r}, not {tuple(variable.shape)}."
    return None
