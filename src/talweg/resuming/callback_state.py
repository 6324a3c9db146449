"""The state of the other callbacks of a run."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from keras import callbacks

from talweg._core.keras_hooks import keras_private
from talweg._core.notices import Notices

_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    callbacks.History: ("epoch", "history"),
    callbacks.ModelCheckpoint: ("best", *keras_private.CHECKPOINT_CALLBACK_STATE),
    callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    callbacks.SwapEMAWeights: keras_private.SWAP_CALLBACK_STATE,
}
_FIRST_BEST: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _attributes(callback: Any) -> list[str]:
    known = (names for cls, names in _ATTRIBUTES.items() if isinstance(callback, cls))
    return [name for names in known for name in names]


def _by_name(listed: Sequence[Any]) -> dict[str, Any]:
    """Those with state, so that others may come and go between two starts."""
    seen, named = Counter[str](), {}
    for callback in listed:
        name = type(callback).__name__
        if hasattr(callback, "get_state") != hasattr(callback, "set_state"):
            raise TypeError(f"The callback {name} needs both `get_state` and `set_state`.")
        if hasattr(callback, "get_state") or _attributes(callback):
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named


def check(listed: Sequence[Any]) -> None:
    _by_name(listed)
    if any(isinstance(callback, callbacks.BackupAndRestore) for callback in listed):
        raise ValueError("`KeepCheckpoints.fit` resumes by itself. Leave `BackupAndRestore` out.")


def before_resuming(listed: Sequence[Any]) -> None:
    for callback in listed:
        if isinstance(callback, callbacks.CSVLogger):
            callback.append = True


def forget_best(listed: Sequence[Any]) -> None:
    """Keras's callbacks may keep it for their next `fit`, which a phase must not notice."""
    for callback in listed:
        if "best" in _attributes(callback):
            callback.best = _FIRST_BEST.setdefault(callback, callback.best)


def swap_live_weights_in(listed: Sequence[Any], states: dict[str, Any]) -> None:
    """The state of `SwapEMAWeights` says what the loaded weights are, so a new phase needs it."""
    for name, callback in _by_name(listed).items():
        if isinstance(callback, callbacks.SwapEMAWeights) and name in states:
            set_states([callback], states)
            callback.on_test_end()


def get_states(listed: Sequence[Any]) -> dict[str, Any]:
    return {
        name: {
            "attributes": {key: getattr(callback, key) for key in _attributes(callback)},
            "own": callback.get_state() if hasattr(callback, "get_state") else None,
        }
        for name, callback in _by_name(listed).items()
    }


def set_states(listed: Sequence[Any], states: dict[str, Any]) -> None:
    named = _by_name(listed)
    if new := [name for name in named if name not in states]:
        Notices().warn(f"The checkpoint has no state for the callbacks {new}, which start afresh.")
    for name in named.keys() & states.keys():
        if strange := sorted(states[name]["attributes"].keys() - set(_attributes(named[name]))):
            raise ValueError(f"The checkpoint has attributes that {name} does not save: {strange}")
        vars(named[name]).update(states[name]["attributes"])
        if hasattr(named[name], "set_state"):
            named[name].set_state(states[name]["own"])
