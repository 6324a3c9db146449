"""What every kind of training data offers to a run that may be resumed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks.callers import RunningFit
from talweg._core.notices import Notices
from talweg.resuming.shares import Shares

DATA_DIFFERS = (
    "The data differs from what this run saw before it was stopped, so it will not end as an "
    "unbroken one would. If it is meant to be the same, seed whatever makes or shuffles it."
)
BATCHES_TO_COMPARE = 8 if keras.backend.backend() == "tensorflow" else 1
"""For `telling_pair`. Only TensorFlow needs to know beforehand which dimensions vary."""


class Feed(ABC):
    """The passes over the data are laid end to end, and an epoch is a stretch of them.

    Attributes:
        steps: The most batches in an epoch; None if that is a pass of unknown length.
        first_batches: A digest of the latest passes' first batches, by the passes' numbers. A
            resumed run compares its data with these.
    """

    def __init__(self, steps: int | None, seed: int) -> None:
        self.steps, self._seed = steps, seed
        self.first_batches: dict[int, str] = {}
        self._notices = Notices()

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """A few figures and a digest, to tell whether another start has the same data."""

    @abstractmethod
    def share_out(self, shares: Shares) -> None:
        """Have this worker take only its share of arrays. A dataset is its own already."""

    @abstractmethod
    def start(self, epoch: int, batch: int) -> Any:
        """Find the place to go on from, and return the `x` for Keras's `fit`."""

    @abstractmethod
    def sample(self) -> Any:
        """Some batch, as (inputs, targets, weights) or fewer."""

    @abstractmethod
    def begin_epoch(self, epoch: int, batch: int, fit: RunningFit | None) -> None:
        """Keras is about to read the epoch, from this batch on."""

    @abstractmethod
    def has_more(self, batches: int) -> bool:
        """Whether the current epoch goes on after so many batches."""

    def _warn(self, reason: str) -> None:
        self._notices.warn(
            "If this run is resumed, it may not see the same batches as an unbroken one, because "
            f"talweg cannot reproduce the data: {reason}."
        )

    def _warn_of_surplus(self, length: int) -> None:
        self._notices.warn(
            f"The data has more than the {length} batches that it announced at the start. As in "
            "`model.fit`, an epoch ends there. To train on the others, pass `steps_per_epoch`."
        )

    def _note_first_batch(self, number: int, batch: Any) -> None:
        digest = digest_of(batch)
        if self.first_batches.get(number, digest) != digest:
            self._notices.warn(DATA_DIFFERS)
        # TensorFlow reads in a thread, so the old dictionary may be in use for a save.
        self.first_batches = dict(sorted((self.first_batches | {number: digest}).items())[-3:])


def telling_pair(batches: Sequence[Any]) -> list[Any]:
    """Keras peeks at two batches, and takes a dimension in which they agree for a fixed one."""

    def dimensions(batch: Any) -> list[Any]:
        return [size for x in keras.tree.flatten(batch) for size in getattr(x, "shape", ())[1:]]

    def differences(batch: Any) -> int:
        pairs = zip(dimensions(batches[0]), dimensions(batch), strict=False)
        return sum(first != other for first, other in pairs)

    return [batches[0], max(batches, key=differences)]


def describe_batches(length: int | None, first: Any) -> dict[str, Any]:
    sizes = (x.shape[0] for x in keras.tree.flatten(first) if len(getattr(x, "shape", ())))
    size = next(sizes, None)
    return {"batches": length, "batch_size": size, "digest": digest_of(first)}


def digest_of(batch: Any) -> str:
    digest = hashlib.sha256()
    for leaf in keras.tree.flatten(batch):
        if hasattr(leaf, "toarray") or hasattr(leaf, "nse"):  # sparse, of SciPy's or JAX's
            leaf = leaf.data
        for name in ("flat_values", "values"):  # of TensorFlow's ragged and sparse tensors
            if not callable(inner := getattr(leaf, name, list)):
                leaf = inner
                break
        array = np.asarray(leaf.cpu().double() if hasattr(leaf, "double") else leaf)
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()[:16]
