"""A `torch.utils.data.DataLoader` as a `Stream`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data

from talweg.backend.streams.stream import Batches, Stream


def is_loader(source: Any) -> bool:
    return isinstance(source, data.DataLoader)


class LoaderStream(Stream):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.is_length_exact = not isinstance(loader.dataset, data.IterableDataset)
        with suppress(TypeError):
            self.length = len(loader)

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        loader = self._loader
        batch_sampler = loader.batch_sampler
        for part in (
            loader,
            loader.sampler,
            batch_sampler,
            getattr(batch_sampler, "sampler", None),
        ):
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(number)
        batches: Iterator[Any] = iter(loader)
        return batches

    def why_not_reproducible(self) -> str | None:
        if self._loader.persistent_workers:
            return "`persistent_workers` carry their random state from one epoch into the next"
        return None if self._loader.in_order else "it has `in_order=False`"

    def shuffles(self) -> bool:
        return not isinstance(self._loader.sampler, data.SequentialSampler)

    def for_keras(self, batches: Batches) -> Any:
        # With a generator of its own, starting an epoch draws nothing from the model's.
        epochs, generator = _Epochs(batches), torch.Generator()
        return data.DataLoader(epochs, None, collate_fn=lambda batch: batch, generator=generator)


class _Epochs(data.IterableDataset):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()
