"""What every kind of training data offers to a run that may be resumed."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import keras
import numpy as np

from talweg._core.notices import Notices

KERAS_PEEKS_AT = 2
"""So many batches, before training, to learn their shapes."""


class Feed(ABC):
    """The passes over the data are laid end to end, and an epoch is a stretch of them.

    Attributes:
        steps: The batches in an epoch; None if that is a pass of unknown length.
        first_batches: A digest of the latest passes' first batches, by the passes' numbers. A
            resumed run compares its data with these.
    """

    def __init__(self, steps: int | None, seed: int) -> None:
        self.steps, self._seed = steps, seed
        self.first_batches: dict[int, str] = {}
        self._notices = Notices()

    @abstractmethod
    def start(self, epoch: int, batch: int) -> Any:
        """Find the place to go on from, and return the `x` for Keras's `fit`."""

    @abstractmethod
    def sample(self) -> Any:
        """Some batch, as (inputs, targets, weights) or fewer."""

    @abstractmethod
    def begin_epoch(self, epoch: int, batch: int) -> None:
        """Keras is about to read the epoch, from this batch on."""

    def has_more(self, batches: int) -> bool:
        """Whether the current epoch goes on after so many batches."""
        return self.steps is None or batches < self.steps

    def _warn(self, reason: str) -> None:
        self._notices.warn(
            "If this run is resumed, it may not see the same batches as an unbroken one, because "
            f"talweg cannot reproduce the data: {reason}."
        )

    def _note_first_batch(self, number: int, batch: Any) -> None:
        digest = digest_of(batch)
        if self.first_batches.setdefault(number, digest) != digest:
            self.first_batches[number] = digest
            self._notices.warn(
                "The data differs from what this run saw before it was stopped, so it will not end "
                "as an unbroken one would. Seed whatever makes or shuffles it."
            )
        self.first_batches = dict(sorted(self.first_batches.items())[-3:])


def digest_of(batch: Any) -> str:
    digest = hashlib.sha256()
    for leaf in keras.tree.flatten(batch):
        if hasattr(leaf, "toarray"):  # one of SciPy's sparse matrices
            leaf = leaf.data
        for name in ("flat_values", "values"):  # of TensorFlow's ragged and sparse tensors
            if not callable(inner := getattr(leaf, name, list)):
                leaf = inner
                break
        array = np.asarray(leaf.cpu().double() if hasattr(leaf, "double") else leaf)
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()[:16]
