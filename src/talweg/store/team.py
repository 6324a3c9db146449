"""The processes of one run, which save and open a checkpoint together and fail together."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from talweg.store.files import CheckpointError

T = TypeVar("T")

_SHORT = 128  # bytes; a message that fits takes one collective
_LENGTH = 8


class Team:
    """Every worker makes the same calls in the same order. By default there is only one.

    Args:
        exchange: A framework's collective, from each worker's bytes to those of all. They must be
            equally many, and a multiple of 4.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, exchange: Callable[[bytes], list[bytes]] | None = None
    ) -> None:
        self.rank, self.size, self._exchange = rank, size, exchange
        self._has_failed = False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each worker's value. It raises if one has failed instead."""
        if self.size == 1:
            return [value]
        messages = self._exchanged((None, value))
        for rank, (failure, _) in enumerate(messages):
            if failure:
                self._has_failed = True
                raise CheckpointError(f"Worker {rank} of {self.size} has failed. {failure}")
        return [value for _, value in messages]

    def wait(self) -> None:
        self.gather(None)

    def first(self, action: Callable[[], T]) -> T:
        """Only the first worker does it, and all get the result."""
        results: list[Any] = self.gather(action() if self.is_first else None)
        return results[0]  # type: ignore[no-any-return]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails in one worker, it fails in all. It must have no other collective.

        The failure takes the place of whatever that worker would have sent next.
        """
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._has_failed:
                self._has_failed = True
                with suppress(CheckpointError):
                    self._exchanged((f"{type(error).__name__}: {error}", None))
            raise
        self.wait()

    def _exchanged(self, message: Any) -> list[Any]:
        body = pickle.dumps(message)
        frame = len(body).to_bytes(_LENGTH) + body
        frames = self._frames(frame, _SHORT)
        longest = _LENGTH + max(int.from_bytes(each[:_LENGTH]) for each in frames)
        if longest > _SHORT:  # in few sizes, as JAX compiles for each
            frames = self._frames(frame, 1 << longest.bit_length())
        return [pickle.loads(each[_LENGTH:]) for each in frames]

    def _frames(self, frame: bytes, size: int) -> list[bytes]:
        assert self._exchange is not None
        try:
            return self._exchange(frame[:size].ljust(size, b"\0"))
        except (RuntimeError, ValueError) as error:
            self._has_failed = True
            raise CheckpointError(
                "Another worker has ended, or does not answer. Start all of them again, to go on "
                f"from the latest checkpoint. The cause: {error}"
            ) from error
