"""Admitting a batch's keys by the framework's own operations, where no kernel can.

It gives the kernel's very result; see `kernels.places`. Keys take their places in rounds, each as
soon as no earlier key of the batch waits for one of its buckets. This is the "deterministic
reservations" of Blelloch et al. (2012). No two writes to one place ever differ.
"""

from dataclasses import dataclass

from keras import ops

from talweg.backend import Tensor, Variable, native
from talweg.kernels.places import BUCKET, COUNT, EMPTY_WORTH, FIELDS, HIGH, LOW, SEEN, TURN
from talweg.keyed.buckets import candidates, places_in, places_of

_BY_BUCKET = (-1, 2, BUCKET)


def admit(
    directory: Variable, keys: Tensor, is_key: Tensor, now: Tensor, capacity: int, admit_after: int
) -> tuple[Tensor, Tensor]:
    """Returns each key's row or -1, and how many found no room. `is_key` is false for padding."""
    buckets, places, held = candidates(directory, keys)
    copies = _shared_copies(buckets)
    batch = _Batch(keys, is_key, now, copies, places_in(copies), places < capacity)
    # The last place takes the writes of those that write nothing.
    local = ops.pad(ops.reshape(held, (-1, len(FIELDS))), [(0, 1), (0, 0)])
    local = batch.marked_as_seen(local)
    local, _ = ops.while_loop(lambda _, waiting: waiting, batch.one_round, (local, ops.any(is_key)))
    found = batch.find(local)
    held = batch.held(batch.counted(local, found, admit_after))
    native.write_rows(directory, ops.reshape(places, (-1,)), ops.reshape(held, (-1, len(FIELDS))))
    is_admitted = (batch.places == found[:, None]) & (held[..., COUNT] > 0)
    refused = ops.sum(ops.cast(is_key & (found < 0), "int32"))
    return ops.max(ops.where(is_admitted, places, -1), axis=1), refused


def _shared_copies(buckets: Tensor) -> Tensor:
    """For each bucket as it is listed, the last position at which the same one is listed."""
    listed = ops.reshape(buckets, (-1,))
    order, size = ops.argsort(listed), ops.shape(listed)[0]
    ordered = ops.take(listed, order)
    groups = ops.cumsum(ops.cast(ordered != ops.roll(ordered, 1, axis=0), "int32"))
    last = ops.take(ops.segment_max(order, groups, size + 1), groups)
    return ops.reshape(ops.segment_sum(last, order, size), (-1, 2))


@dataclass(frozen=True)
class _Batch:
    """It works on `local`, a copy of its buckets, in which `buckets` and `places` are counted."""

    keys: Tensor
    is_key: Tensor
    now: Tensor
    buckets: Tensor
    places: Tensor
    has_row: Tensor

    def held(self, local: Tensor) -> Tensor:
        return ops.take(local, self.places, axis=0)

    def find(self, local: Tensor) -> Tensor:
        return ops.where(self.is_key, places_of(self.keys, self.places, self.held(local)), -1)

    def _sightings(self, local: Tensor, found: Tensor) -> Tensor:
        ones = ops.cast(found >= 0, "int32")
        return ops.segment_sum(ones, ops.maximum(found, 0), ops.shape(local)[0])

    def marked_as_seen(self, local: Tensor) -> Tensor:
        seen = ops.where(self._sightings(local, self.find(local)) > 0, self.now, local[:, SEEN])
        return ops.stack([local[:, LOW], local[:, HIGH], local[:, COUNT], seen], axis=1)

    def counted(self, local: Tensor, found: Tensor, admit_after: int) -> Tensor:
        old, sightings = local[:, COUNT], self._sightings(local, found)
        seen = ops.minimum(ops.abs(old) + sightings, TURN)
        is_admitted = (old > 0) | ((seen >= admit_after) & (sightings > 0))
        count = ops.where(is_admitted, seen, -seen)
        return ops.stack([local[:, LOW], local[:, HIGH], count, local[:, SEEN]], axis=1)

    def one_round(self, local: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        held, spare = self.held(local), ops.shape(local)[0] - 1
        ages = ops.where(held[..., SEEN] == 0, TURN, (self.now - held[..., SEEN]) % TURN)
        ages = ops.reshape(ops.where(self.has_row & (held[..., COUNT] <= 0), ages, 0), _BY_BUCKET)
        worth = ops.sum(ops.where(ages == TURN, EMPTY_WORTH, ops.minimum(ages, 1)), axis=2)
        is_new = self.is_key & (places_of(self.keys, self.places, held) < 0)
        waits = is_new & (ops.max(worth, axis=1) > 0)
        is_next = waits & self._is_first(waits)

        is_second = worth[:, 1:] > worth[:, :1]
        ages = ops.where(is_second, ages[:, 1], ages[:, 0])
        places = ops.where(is_second, self.places[:, BUCKET:], self.places[:, :BUCKET])
        is_taken = is_next[:, None] & (ages == ops.max(ages, axis=1, keepdims=True))
        taken = ops.min(ops.where(is_taken, places, spare), axis=1, keepdims=True)
        zeros = ops.zeros_like(self.keys[:, :1])
        entries = ops.concatenate([self.keys, zeros, zeros + self.now], axis=1)
        return ops.scatter_update(local, taken, entries), ops.any(waits & ~is_next)

    def _is_first(self, waits: Tensor) -> Tensor:
        """In both of its buckets, of the keys that wait."""
        size = ops.shape(waits)[0]
        priority = ops.where(waits, size - ops.arange(size, dtype="int32"), 0)[:, None]
        both = ops.reshape(ops.concatenate([priority, priority], axis=1), (-1,))
        highest = ops.segment_max(both, ops.reshape(self.buckets, (-1,)), size * 2)
        return ops.all(ops.take(highest, self.buckets) == priority, axis=1)
