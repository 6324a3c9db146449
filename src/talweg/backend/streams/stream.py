"""What a source of batches offers, if those can only be read in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

Batches = Callable[[], Iterator[Any]]


class Stream(ABC):
    """
    Attributes:
        length: That of one pass, as the source announces it. None if it is unknown or endless.
        is_length_exact: Whether each pass has that very length.
        is_endless: Whether that is known.
        has_one_pass: Whether it cannot be read again.
        draws_in_caller: Whether it may use the global generators, in the thread that reads it.
    """

    length: int | None = None
    is_length_exact = is_endless = has_one_pass = False
    draws_in_caller = True

    @abstractmethod
    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        """It is called once for each number, from 0 on."""

    @abstractmethod
    def shuffles(self) -> bool: ...

    @abstractmethod
    def for_keras(self, batches: Batches) -> Any:
        """A source of the same kind, so that Keras treats the batches as it would the user's."""

    def why_not_reproducible(self) -> str | None:
        return None

    def needs_whole_passes(self) -> bool:
        """Whether a pass may depend on how far the earlier ones were read."""
        return False
