"""Making a row as if no key had ever held it, in the table and in any optimizer's state.

A table ends in *blank* rows, which nothing looks up. Whatever an optimizer keeps for those is what
it keeps for an untouched row at this step, so a copy of it resets a row under every rule and
wrapper, known or not. Each entry is copied from a blank row that is drawn at random, with all its
state, so that new keys do not all start alike.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from talweg._core import memory
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import own_writes
from talweg._core.memory import Array
from talweg._core.notices import Notices
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.accumulation import LOG_IDS
from talweg.engine.state.debts import is_of_catch_up
from talweg.engine.state.following import Follower
from talweg.engine.state.slots import owners_of
from talweg.keyed.directory import Directory, lost_rows

BLANK_ROWS = 16
_ROWS_AT_ONCE = 2**14
_COPY_OF_WEIGHTS = re.compile(r"average|slow|stash|snapshot_\d+")


def row_state(optimizer: Any, table: Variable) -> list[tuple[Variable, str]]:
    """The optimizer's variables with an entry for each of the table's rows, and their roles."""
    weights, length = keras_private.built_variables(optimizer), table.shape[0]
    if not any(weight is table for weight in weights):
        return []
    if sum(path_of(weight) == path_of(table) for weight in weights) > 1:
        raise ValueError(
            f"Two weights have the path {path_of(table)!r}, so the optimizer's state for each "
            "cannot be told apart. Give their layers different names."
        )
    state = list(optimizer.variables)
    own, unowned = [], []
    for variable, (place, role) in zip(state, owners_of(state, weights), strict=True):
        if tuple(variable.shape[:1]) == (length,) and role != LOG_IDS:
            if place is None:
                unowned.append((variable, role))
            elif weights[place] is table:
                own.append((variable, role))
    if mixed := [v.path for v, _ in own if v.shape != table.shape and length in v.shape[1:]]:
        raise ValueError(
            f"The optimizer's {mixed[0]!r} mixes the rows of {path_of(table)!r}, so none can be "
            "reset alone. For `SOAP`, keep `max_precondition_dim` below the table's capacity."
        )
    # Keras's Adafactor does not name its state after its weights, but creates it in their order.
    alike = [weight is table for weight in weights if tuple(weight.shape[:1]) == (length,)]
    if len(unowned) % len(alike):
        raise ValueError(
            f"It is not clear whether {unowned[0][0].path!r} is the optimizer's state for "
            f"{path_of(table)!r}. Give that table a capacity of its own."
        )
    share = len(unowned) // len(alike)
    return own + unowned[alike.index(True) * share :][:share]


def _last_rows(variable: Variable) -> Array:
    ids = np.arange(variable.shape[0] - BLANK_ROWS, variable.shape[0])
    return memory.rows_on_host(variable, ids)


def _in_pieces(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def reset_rows(table: Variable, state: list[Variable], rows: Array, seed: int) -> None:
    for variable in (table, *state):
        blanks, random = _last_rows(variable), np.random.default_rng(seed)
        is_mixed = variable.shape == table.shape and np.any(blanks != blanks[0])

        def drawn(count: int, blanks: Array = blanks, random: Any = random) -> Array:
            sources = random.integers(BLANK_ROWS, size=(count, table.shape[1]), dtype="uint8")
            return np.take_along_axis(blanks, sources, axis=0)

        pieces = ((some, drawn(len(some)) if is_mixed else blanks[0]) for some in _in_pieces(rows))
        with own_writes():
            memory.set_rows(variable, pieces)


class _StateKeeper:
    """Resets the state of rows that a load of weights alone gives to other keys, or to none."""

    def __init__(self, optimizer: Any, table: Variable, directory: Directory) -> None:
        self._counter = keras_private.call_counter(optimizer)
        self._table, self._directory = table, directory
        self._obstacle = None
        try:  # a row that is set is forgiven its debts anyway
            self._state = [s for s in row_state(optimizer, table) if not is_of_catch_up(s[1])]
        except ValueError as error:  # which matters only once a row changes hands
            self._state, self._obstacle = [], str(error)
        self._before_fill: Array | None = None
        self._follower = Follower(self, [directory.places], [[v for v, _ in self._state]])

    def call_counter(self) -> Variable:
        return self._counter

    def hides_live_weights(self) -> bool:
        return False

    def follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """Loaders set the table before its directory."""
        new, old = memory.on_host(value), self._directory.on_host()
        if not is_whole and np.shares_memory(new, old):  # it is about to be filled in place
            self._before_fill = old.copy()
            return
        if is_whole and self._before_fill is not None:
            old = self._before_fill
        rows, self._before_fill = lost_rows(old, new), None
        if len(rows) and self._obstacle:
            Notices().warn(f"{len(rows):,} rows keep the state of earlier keys. {self._obstacle}")
        for variable, role in self._state if len(rows) else ():
            blank, is_copy = _last_rows(variable)[0], _COPY_OF_WEIGHTS.fullmatch(role)
            pieces = (
                (some, memory.rows_on_host(self._table, some) if is_copy else blank)
                for some in _in_pieces(rows)
            )
            memory.set_rows(variable, pieces)

    def restart(self, weight: Variable) -> None:
        """A directory is never frozen."""


_keepers: "weakref.WeakKeyDictionary[Any, dict[int, _StateKeeper]]" = weakref.WeakKeyDictionary()


def keep_state_true(optimizer: Any, table: Variable, directory: Directory) -> None:
    """For as long as the optimizer lives."""
    if optimizer is not None and optimizer.built:
        keepers = _keepers.setdefault(optimizer, {})
        if id(table) not in keepers:
            with native.eagerly():
                keepers[id(table)] = _StateKeeper(optimizer, table, directory)
