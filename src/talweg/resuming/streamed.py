"""Feeding from data that can only be read in order: `tf.data`, and a `DataLoader`."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from talweg.backend.streams import Stream
from talweg.resuming import randomness
from talweg.resuming.feed import KERAS_PEEKS_AT, Feed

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

    def start(self, epoch: int, batch: int) -> Any:
        if self._is_by_passes:
            number, skipped = epoch, batch
        else:
            position, length = epoch * (self.steps or 0) + batch, self._stream.length
            number, skipped = divmod(position, length) if length else (0, position)
        for earlier in range(number):
            batches = self._pass(earlier)
            if earlier in self.first_batches:
                next(batches, None)
        self._batches = self._passes_from(number)
        deque(islice(self._batches, skipped), maxlen=0)
        self._ahead.extend(islice(self._batches, KERAS_PEEKS_AT))
        self._samples = [batch for batch in self._ahead if batch is not _END_OF_PASS]
        if not self._samples or self._ahead[0] is _END_OF_PASS:
            raise ValueError(f"The data ends before batch {batch} of epoch {epoch}.")
        return self._stream.for_keras(self._serve, self.steps or _ANY_LENGTH)

    def sample(self) -> Any:
        return self._samples[0]

    def _pass(self, number: int) -> Iterator[Any]:
        seed = randomness.seed_for(self._seed, number)
        seeded: Any = randomness.seeded if self._stream.draws_in_caller else nullcontext
        with seeded(seed):
            source = self._stream.start_pass(number, seed)

        def batches() -> Iterator[Any]:
            for index in count():
                with seeded(randomness.seed_for(seed, index)):
                    batch = next(source, _END_OF_PASS)
                if batch is _END_OF_PASS:
                    if not index:
                        raise ValueError(f"Pass {number + 1} over the data has no batch.")
                    return
                if not index:
                    self._note_first_batch(number, batch)
                yield batch

        return batches()

    def _passes_from(self, first: int) -> Iterator[Any]:
        for number in count(first):
            yield from self._pass(number)
            if self._is_by_passes:
                yield _END_OF_PASS

    def begin_epoch(self, epoch: int, batch: int) -> None:
        with self._reading:
            self._turn, self._served, self._length_of_epoch = object(), batch, None

    def has_more(self, batches: int) -> bool:
        return self._length_of_epoch is None or batches < self._length_of_epoch

    def _serve(self) -> Iterator[Any]:
        """An epoch. Keras starts more iterators than it reads, and peeks before training."""
        if (turn := self._turn) is None:
            yield from self._samples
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
        if self._is_by_passes:
            if not self._ahead:
                self._ahead.append(next(self._batches))
            if self._ahead[0] is _END_OF_PASS:
                self._ahead.popleft()
                self._length_of_epoch = self._served
            elif self._served == self.steps:
                raise ValueError(f"The data has more than the {self.steps} batches of its length.")
        elif self._served == self.steps:
            self._length_of_epoch = self._served
        return batch
