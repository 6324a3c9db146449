"""What a back end offers to the processes that train one model together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from talweg.backend.protocol import Tensor, Variable

WritableShard: TypeAlias = tuple[tuple[int, ...], np.ndarray[Any, Any]]
"""Its first index on each axis, and its values."""


class Shard(NamedTuple):
    """`start` has its first index on each axis. Only its own worker has `values`."""

    worker: int
    start: tuple[int, ...]
    shape: tuple[int, ...]
    values: Tensor | None


class BatchShare(NamedTuple):
    """A process takes one of `parts` of a batch, whose size must be a multiple of `unit`."""

    part: int = 0
    parts: int = 1
    unit: int = 1


class Processes(Protocol):
    """Implemented by each back end's module `processes`, and by `lone_process`."""

    have_own_variables: bool
    """Whether metrics, seeds and layers' state may differ from one process to the next."""

    def is_chief(self, model: Any) -> bool:
        """Whether this is the process that writes for all that train the model."""

    def count(self, model: Any) -> int:
        """How many train the model."""

    def wait_for_all(self, model: Any) -> None:
        """Return once every process that trains the model has come here."""

    def place(self) -> tuple[int, int]:
        """This one's rank among those that can `exchange`, and how many they are."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Every process's message. They have one length, which is a multiple of 4."""

    def why_no_shared_run(self, model: Any) -> str | None:
        """Why several cannot go through `KeepCheckpoints.fit` as they are set up, and the cure."""

    def batch_share(self) -> BatchShare: ...

    def copy_from_chief(self, variables: Sequence[Variable]) -> None:
        """Where each process has its own values, all get the first one's."""

    def is_spread(self, variable: Variable) -> bool:
        """Whether it is one array over several processes, be it sharded or replicated."""

    def shards(self, x: Tensor, name: str) -> list[Shard]:
        """They cover it once. There are none if this process can read all of it by itself.

        Raises:
            NotImplementedError: If it is sharded in a way that talweg does not know.
        """

    def writing_own_shards(
        self, variable: Variable, is_in_fit: bool
    ) -> AbstractContextManager[list[WritableShard]]:
        """Of one that `is_spread`. They are written in place if they can be; see `own_memory`."""

    def laid_out(
        self, shape: tuple[int, ...], dtype: str, layout: Any, fill: Callable[[Variable], Any]
    ) -> Tensor:
        """For an initializer that Keras gives a `layout`.

        `fill` writes a variable's own shards, and returns an array that all processes agree on.
        """
