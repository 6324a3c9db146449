"""Presenting many tensors to a kernel as a few flat vectors."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch

from talweg.backend.protocol import Tensor

_SMALL = 2**16  # elements; a larger tensor is a vector by itself
_BUCKET = 2**21


def _owns_its_memory(x: Tensor) -> bool:
    """Whether no other tensor or array would notice if it moved."""
    storage = x.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # `storage` itself is one
    return bool(users == 2 and storage.nbytes() == x.nbytes)


class _Bucket:
    """Small tensors, end to end.

    Our own variables move into one buffer for good. So may the model's, if nothing else points at
    their memory; whatever is not found end to end at a step is copied in, and out.
    """

    def __init__(self, members: list[list[Tensor]], borrowed: int, adopts: bool) -> None:
        self.shapes = [tensors[0].shape for tensors in members]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.length, width = sum(self.sizes), members[0][0].itemsize
        self.offsets = [width * start for start in accumulate(self.sizes[:-1], initial=0)]
        columns = [list(column) for column in zip(*members, strict=True)]
        self.borrowed = columns[:borrowed]
        self.owned = [self._moved_together(column) for column in columns[borrowed:]]
        self.scratch: dict[int, tuple[Tensor, list[Tensor]]] = {}
        for column in self.borrowed:
            if adopts and all(map(_owns_its_memory, column)):
                self._moved_together(column)

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        return [x.view(shape) for x, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]

    def _moved_together(self, column: list[Tensor]) -> Tensor:
        flat = torch.cat([x.detach().reshape(-1) for x in column])
        for x, piece in zip(column, self._pieces(flat), strict=True):
            x.data = piece
        return flat

    def _in_place(self, column: list[Tensor]) -> Tensor | None:
        first = column[0]
        start, end = first.data_ptr(), (first.storage_offset() + self.length) * first.itemsize
        is_whole = (
            first.untyped_storage().nbytes() >= end
            and [x.data_ptr() - start for x in column] == self.offsets
            and all(map(torch.Tensor.is_contiguous, column))
        )
        return first.as_strided((self.length,), (1,)).detach() if is_whole else None

    def run(self, kernel: Callable[..., None], inputs: list[Tensor], scalars: list[Tensor]) -> None:
        vectors, copied = [], []
        for place, column in enumerate([inputs, *self.borrowed]):
            vector = self._in_place(column)
            if vector is None:
                if place not in self.scratch:
                    flat = column[0].new_empty(self.length)
                    self.scratch[place] = flat, self._pieces(flat)
                vector, pieces = self.scratch[place]
                torch._foreach_copy_(pieces, column)
                copied += [(column, pieces)] if place else []
            vectors.append(vector)
        kernel(*vectors, *self.owned, *scalars)
        for column, pieces in copied:
            torch._foreach_copy_(column, pieces)
        for column in self.borrowed:
            torch.autograd.graph.increment_version(column)  # so that a stale graph is refused


class FlatRunner:
    """A `protocol.Runner` for a kernel that takes (input, *targets, *scalars), all flat."""

    def __init__(
        self,
        kernel: Callable[..., None],
        targets: list[list[Tensor]],
        borrowed: int,
        sources: list[Tensor],
        adopts: bool,
    ) -> None:
        self.kernel, self.sources = kernel, sources
        sizes = [tensors[0].numel() for tensors in targets]
        self.large = [(i, tensors) for i, tensors in enumerate(targets) if sizes[i] >= _SMALL]
        self.buckets = [
            (places, _Bucket([targets[i] for i in places], borrowed, adopts))
            for places in _grouped(sizes)
        ]

    def __call__(self, inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        inputs = inputs or self.sources
        scalars = [x.detach().clone() for x in scalars]  # alike to the compiler at every call
        for places, bucket in self.buckets:
            bucket.run(self.kernel, [inputs[place] for place in places], scalars)
        for place, tensors in self.large:
            vectors = [inputs[place].reshape(-1), *(x.view(-1) for x in tensors)]
            self.kernel(*(vector.detach() for vector in vectors), *scalars)


def _grouped(sizes: list[int]) -> Iterator[list[int]]:
    """The places of the small tensors, bucket by bucket."""
    group: list[int] = []
    filled = 0
    for place, size in enumerate(sizes):
        if size < _SMALL:
            if filled + size > _BUCKET:
                yield group
                group, filled = [], 0
            group.append(place)
            filled += size
    if group:
        yield group
