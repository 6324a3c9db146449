"""Which key holds which row of a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from talweg._core import memory
from talweg._core.keras_hooks.watching import Watcher, own_writes, watch
from talweg._core.memory import Array
from talweg._core.notices import Notices
from talweg.backend import Tensor, Variable, kernels, native
from talweg.kernels import library, places
from talweg.kernels.places import COUNT, HIGH, LOW, SEEN, TURN
from talweg.kernels.program import ADMIT
from talweg.keyed import admission, buckets

_KEYS_AT_ONCE = 2**16  # a lookup reads 512 bytes for each


class Usage(NamedTuple):
    """What `KeyedEmbedding.usage()` returns. The counts are of the table's whole life.

    Attributes:
        capacity: How many keys can have a row.
        size: How many have one now.
        admitted: How many were given one.
        refused: How often a key was looked up in training, and there was no room for it.
        evicted: How many have lost their row.
        steps: How often the layer was called in training.
    """

    capacity: int
    size: int
    admitted: int
    refused: int
    evicted: int
    steps: int


def tallies_in(digits: Any) -> list[int]:
    return [int(lower) + int(upper) * TURN for lower, upper in np.asarray(digits)]


def digits_of(tallies: list[int]) -> Array:
    return np.array([divmod(tally, TURN)[::-1] for tally in tallies], "int32")


def idle_steps_of(seen: Array, steps: int) -> Array:
    return np.asarray((steps % TURN - seen) % TURN)


def lost_rows(old: Array, new: Array) -> Array:
    """Those that had a key in one state of a directory, and have none or another in the next."""
    stays = (new[:, COUNT] > 0) & (old[:, LOW] == new[:, LOW]) & (old[:, HIGH] == new[:, HIGH])
    return np.flatnonzero((old[:, COUNT] > 0) & ~stays)


class Directory(Watcher):
    """
    Args:
        name: That of the layer.
        add_integers: Creates a variable of zeros, from its name and its shape.
    """

    def __init__(
        self, name: str, capacity: int, add_integers: Callable[[str, tuple[int, int]], Variable]
    ) -> None:
        self._name, self.capacity = name, capacity
        length = capacity + -capacity % places.BUCKET
        self.places = add_integers("places", (length, len(places.FIELDS)))
        self.tallies = add_integers("tallies", (len(places.TALLIES), 2))
        self._notices, self._refused_before = Notices(), 0
        watch(self.tallies, self)

    def rows_of(self, keys: Tensor) -> Tensor:
        """Of keys of shape `(n, 2)`; -1 for those without one."""
        if (length := keys.shape[0]) == 0:
            return keys[:, 0]
        if not isinstance(length, int) or length <= _KEYS_AT_ONCE or native.is_tracing():
            return buckets.rows_of(self.places, keys)
        starts = range(0, length, _KEYS_AT_ONCE)
        return ops.concatenate([self.rows_of(keys[at : at + _KEYS_AT_ONCE]) for at in starts])

    def or_shared(self, rows: Tensor, is_key: Tensor | None) -> Tensor:
        rows = ops.where(rows < 0, self.capacity + places.FALL_BACK_ROW, rows)
        if is_key is None:
            return rows
        return ops.where(is_key, rows, self.capacity + places.PADDING_ROW)

    def admit(self, keys: Tensor, admit_after: int, padding: Array | None) -> Tensor:
        """One step. Returns a row for each key, which may be a shared one."""
        before = native.read(self.tallies)[places.REFUSED, 0] + 0  # on torch, a copy
        with own_writes():
            if self.why_no_kernel():
                rows = self._admit_by_operations(keys, admit_after, padding)
            else:
                of_padding = (0, 0, 0) if padding is None else (1, *padding)
                settings = np.array([self.capacity, admit_after, *of_padding], "int32")
                rows = kernels.admit(settings, keys, [self.places, self.tallies])
        native.call_if(native.read(self.tallies)[places.REFUSED, 0] != before, self._warn_of_room)
        return rows

    def why_no_kernel(self) -> str | None:
        return (
            library.why_unavailable()
            or kernels.why_not([self.places])[0]
            or kernels.why_not_compiled(ADMIT)
        )

    def _admit_by_operations(self, keys: Tensor, admit_after: int, padding: Array | None) -> Tensor:
        is_key = is_no_padding(keys, padding) if padding is not None else keys[:, 0] == keys[:, 0]
        lower, upper = ops.unstack(native.read(self.tallies), axis=1)
        now = lower[places.STEPS] + 1
        rows, refused = admission.admit(self.places, keys, is_key, now, self.capacity, admit_after)
        lower = lower + ops.stack([ops.ones_like(refused), refused, ops.zeros_like(refused)])
        native.write(self.tallies, ops.stack([lower % TURN, upper + lower // TURN], axis=1))
        return self.or_shared(rows, is_key)

    def _warn_of_room(self) -> None:
        self._notices.warn(
            f"{self._name!r} has no room for some new keys, which share its fall-back row. Raise "
            f"its capacity of {self.capacity:,}, or have the callback `EvictRows` keep more free."
        )

    def after_assign(self, variable: Variable, is_handed_back: bool) -> None:
        """JAX's `fit` shows the tallies only when it hands them back."""
        if not is_handed_back:
            self.note_refusals()
        elif self.read_tallies()[places.REFUSED] > self._refused_before:
            self._warn_of_room()

    def note_refusals(self) -> None:
        """Those so far are no news."""
        self._refused_before = self.read_tallies()[places.REFUSED]

    def read_tallies(self) -> list[int]:
        return tallies_in(self.tallies.numpy())

    def on_host(self) -> Array:
        """The places, borrowed: let go of them before they are written."""
        return memory.on_host(native.read(self.places))

    def usage(self) -> Usage:
        size = int(np.count_nonzero(self.on_host()[:, COUNT] > 0))
        steps, refused, evicted = self.read_tallies()
        return Usage(self.capacity, size, size + evicted, refused, evicted, steps)

    def residents(self) -> tuple[Array, Array, Array]:
        """The rows that have keys, how often each key was seen, and for how many steps not."""
        held = self.on_host()
        rows = np.flatnonzero(held[:, COUNT] > 0)
        steps = self.read_tallies()[places.STEPS]
        return rows, held[rows, COUNT], idle_steps_of(held[rows, SEEN], steps)

    def free(self, rows: Array) -> None:
        tallies = self.read_tallies()
        tallies[places.EVICTED] += len(rows)
        with own_writes():
            memory.set_rows(self.places, [(rows, np.zeros(len(places.FIELDS), "int32"))])
            self.tallies.assign(digits_of(tallies))


def is_no_padding(keys: Tensor, padding: Array) -> Tensor:
    return ops.any(ops.not_equal(keys, padding), axis=-1)
