"""Feeding from data that can only be read in order, such as `tf.data` and a `DataLoader`."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

from talweg._core.keras_hooks.callers import RunningFit
from talweg.backend.streams.stream import Stream
from talweg.resuming import randomness
from talweg.resuming.feed import BATCHES_TO_COMPARE, Feed, describe_batches, telling_pair
from talweg.resuming.shares import Shares

_ANY_LENGTH = 2**31 - 1
_END_OF_PASS = object()


class StreamedFeed(Feed):
    """To go on within a pass, it reads that pass again up to there."""

    def __init__(self, stream: Stream, steps_per_epoch: int | None, seed: int) -> None:
        if stream.is_endless and not steps_per_epoch:
            raise ValueError("An endless dataset needs `steps_per_epoch`.")
        super().__init__(steps_per_epoch or stream.length, seed)
        self._stream, self._is_by_passes = stream, not steps_per_epoch
        self._ahead: deque[Any] = deque()
        self._reading = threading.RLock()  # TensorFlow reads ahead in a thread
        self._turn: object | None = None
        self._served = 0
        self._length_of_epoch: int | None = None
        if reason := stream.why_not_reproducible():
            self._warn(reason)

    @cached_property
    def _first_pass(self) -> tuple[list[Any], Generator[Any]]:
        """Its first batches, which every start reads, and the others."""
        batches = self._read_pass(0)
        return list(islice(batches, BATCHES_TO_COMPARE)), batches

    def sample(self) -> Any:
        if not (head := self._first_pass[0]):
            raise ValueError("The data has no batch.")
        return head[0]

    def description(self) -> dict[str, Any]:
        return describe_batches(self._stream.length, self.sample())

    def share_out(self, shares: Shares) -> None:
        """Nothing to do: each worker has its own stream."""

    def start(self, epoch: int, batch: int) -> Any:
        stream, number, skipped = self._stream, epoch, batch
        if not self._is_by_passes:
            position = epoch * (self.steps or 0) + batch
            length = stream.length if stream.is_length_exact else None
            number, skipped = divmod(position, length) if length else (0, position)
        batches_of_each = None if number and stream.needs_whole_passes() else 1
        for earlier in range(number):
            deque(islice(self._pass(earlier), batches_of_each), maxlen=0)
            self._first_pass[1].close()  # which lets its workers and its cache go
        self._batches = self._passes_from(number)
        for batch_read in islice(self._batches, skipped + 1):
            if batch_read is _END_OF_PASS:
                raise ValueError(f"The data ends before batch {batch} of epoch {epoch}.")
        self._ahead.append(batch_read)
        return stream.for_keras(self._serve)

    def _read_pass(self, number: int) -> Generator[Any]:
        seed = randomness.seed_for(self._seed, number)
        seeded: Any = randomness.seeded if self._stream.draws_in_caller else nullcontext
        with seeded(seed):
            source = self._stream.start_pass(number, seed)
        for index in count():
            with seeded(randomness.seed_for(seed, index)):
                batch = next(source, _END_OF_PASS)
            if batch is _END_OF_PASS:
                return
            if self._is_by_passes and index == self.steps:
                self._warn_of_surplus(index)
                return
            yield batch

    def _pass(self, number: int) -> Iterator[Any]:
        batches = self._read_pass(number) if number else chain(*self._first_pass)
        if (first := next(batches, _END_OF_PASS)) is _END_OF_PASS:
            raise ValueError(f"Pass {number + 1} over the data has no batch.")
        if number in self.first_batches or number > max(self.first_batches, default=-1):
            self._note_first_batch(number, first)
        return chain([first], batches)

    def _passes_from(self, first: int) -> Iterator[Any]:
        for number in count(first):
            yield from self._pass(number)
            if self._is_by_passes:
                yield _END_OF_PASS

    def begin_epoch(self, epoch: int, batch: int, fit: RunningFit | None) -> None:
        with self._reading:
            self._turn, self._served, self._length_of_epoch = object(), batch, None
        if fit:
            fit.expect_batches(self.steps or _ANY_LENGTH)
            if self._stream.has_one_pass:
                fit.read_generator_by(self._serve)

    def has_more(self, batches: int) -> bool:
        return self._length_of_epoch is None or batches < self._length_of_epoch

    def _serve(self) -> Iterator[Any]:
        """An epoch. Keras starts more iterators than it reads, and peeks before training."""
        if (turn := self._turn) is None:
            yield from telling_pair(self._first_pass[0])
            return
        while True:
            with self._reading:
                if turn is not self._turn or self._length_of_epoch is not None:
                    return
                batch = self._take()
            yield batch

    def _take(self) -> Any:
        """It looks one ahead, so that the last batch is known for what it is."""
        batch = self._ahead.popleft() if self._ahead else next(self._batches)
        self._served += 1
        if not self._is_by_passes:
            is_last = self._served == self.steps
        elif not (is_last := (following := next(self._batches)) is _END_OF_PASS):
            self._ahead.append(following)
        if is_last:
            self._length_of_epoch = self._served
        return batch
