"""Presenting many tensors to a kernel as a few flat vectors."""

from collections.abc import Callable, Iterator, Sequence

import torch

from talweg.backend.protocol import FusedJob, Tensor

_SMALL = 2**16  # elements; a larger tensor is a vector by itself
_BUCKET = 2**21
LINE = 512  # elements that share their set's scalars

Kernel = Callable[..., None]
"""Takes (input, *targets, *scalars), and writes the targets."""


def _owns_its_memory(x: Tensor) -> bool:
    """Whether no other tensor or array would notice if it moved."""
    storage = x.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # `storage` itself is one
    return bool(users == 2 and storage.nbytes() == x.nbytes)


class _Bucket:
    """Small tensors, end to end.

    Our own variables move into one buffer for good. So may the model's, if nothing else points at
    their memory; whatever is not found end to end at a step is copied in, and out.

    If the tensors belong to sets with scalars of their own, each set is padded to whole lines. The
    kernel then gets matrices, and those scalars as columns, so that one call still serves all.
    """

    moves = 0  # by all buckets, as one may take variables out of another

    def __init__(
        self, members: list[list[Tensor]], sets: list[int], borrowed: int, adopts: bool
    ) -> None:
        self.shapes = [tensors[0].shape for tensors in members]
        self.starts, self.length, line_sets = _laid_out([s.numel() for s in self.shapes], sets)
        self.line_sets = torch.tensor(line_sets, device=members[0][0].device) if sets else None
        self._buffers: dict[int, Tensor] = {}
        self.offsets = [members[0][0].itemsize * start for start in self.starts]
        columns = [list(column) for column in zip(*members, strict=True)]
        self.borrowed = columns[:borrowed]
        self.scratch: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self.shape = (len(line_sets), LINE) if sets else (self.length,)
        self._homes = [(column, self._moved_together(column)) for column in columns[borrowed:]]
        self.owned = [flat.view(self.shape) for _, flat in self._homes]
        for column in self.borrowed:
            if adopts and all(map(_owns_its_memory, column)):
                self._moved_together(column)
        self._moves_seen = _Bucket.moves

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        places = zip(self.starts, self.shapes, strict=True)
        return [flat[start : start + shape.numel()].view(shape) for start, shape in places]

    def _moved_together(self, column: list[Tensor]) -> Tensor:
        flat = column[0].new_zeros(self.length)
        self._buffers[flat.data_ptr()] = flat
        self._move_into(flat, column)
        return flat

    def _move_into(self, flat: Tensor, column: list[Tensor]) -> None:
        for x, piece in zip(column, self._pieces(flat), strict=True):
            if x.untyped_storage()._cdata != flat.untyped_storage()._cdata:
                x.data = piece.copy_(x.detach())
                _Bucket.moves += 1

    def _in_place(self, column: list[Tensor]) -> Tensor | None:
        first = column[0]
        start, end = first.data_ptr(), (first.storage_offset() + self.length) * first.itemsize
        is_whole = (
            first.untyped_storage().nbytes() >= end
            and (self.line_sets is None or start in self._buffers)  # the padding must be ours
            and [x.data_ptr() - start for x in column] == self.offsets
            and all(map(torch.Tensor.is_contiguous, column))
        )
        return (
            first.as_strided((self.length,), (1,)).detach().view(self.shape) if is_whole else None
        )

    def run(self, kernel: Kernel, inputs: list[Tensor], scalars: list[Tensor]) -> None:
        if self._moves_seen != _Bucket.moves:
            for column, flat in self._homes:
                self._move_into(flat, column)
            self._moves_seen = _Bucket.moves
        vectors, copied = [], []
        for place, column in enumerate([inputs, *self.borrowed]):
            vector = self._in_place(column)
            if vector is None:
                if place not in self.scratch:
                    flat = column[0].new_zeros(self.length)
                    self.scratch[place] = flat.view(self.shape), self._pieces(flat)
                vector, pieces = self.scratch[place]
                torch._foreach_copy_(pieces, column)
                copied += [(column, pieces)] if place else []
            vectors.append(vector)
        kernel(*vectors, *self.owned, *scalars)
        for column, pieces in copied:
            torch._foreach_copy_(column, pieces)
        for column in self.borrowed:
            torch.autograd.graph.increment_version(column)  # so that a stale graph is refused


def _laid_out(sizes: list[int], sets: list[int]) -> tuple[list[int], int, list[int]]:
    """Where each tensor starts, the whole length, and the set of each line."""
    starts, length, line_sets = [], 0, list[int]()
    for place, size in enumerate(sizes):
        if place and sets and sets[place] != sets[place - 1]:
            length = len(line_sets) * LINE
        starts.append(length)
        length += size
        if sets:
            line_sets += [sets[place]] * (-(-length // LINE) - len(line_sets))
    if sets:
        line_sets += sets[:1] * (2 - len(line_sets))  # the compiler takes a length of 1 for special
    return starts, len(line_sets) * LINE or length, line_sets


class FlatRunner:
    """A `protocol.Runner` for element-wise kernels.

    Args:
        kernel_for: From the places of the scalars that come as columns to the kernel, and to
            whether that is compiled.
    """

    def __init__(
        self,
        job: FusedJob,
        targets: list[list[Tensor]],
        kernel_for: Callable[[tuple[int, ...]], tuple[Kernel, bool]],
    ) -> None:
        self.job, self.sources = job, [variable.value for variable in job.sources]
        sizes = [tensors[0].numel() for tensors in targets]
        self.large = [(i, tensors) for i, tensors in enumerate(targets) if sizes[i] >= _SMALL]
        self.kernel = kernel_for(())[0] if self.large else None
        small = [place for place, size in enumerate(sizes) if size < _SMALL]
        self.buckets = []
        for places in _grouped(
            sorted(small, key=job.sets.__getitem__) if job.by_set else small, sizes
        ):
            kernel, is_compiled = kernel_for(tuple(job.by_set))
            sets = [job.sets[place] for place in places] if job.by_set else []
            bucket = _Bucket([targets[i] for i in places], sets, job.borrowed, adopts=is_compiled)
            self.buckets.append((places, kernel, bucket))

    def __call__(self, inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        inputs, by_set = inputs or self.sources, self.job.by_set
        scalars = [x.detach().clone() for x in scalars]  # alike to the compiler at every call
        for places, kernel, bucket in self.buckets:
            own = list(scalars)
            for place in by_set:
                own[place] = own[place].index_select(0, bucket.line_sets).view(-1, 1).detach()
            bucket.run(kernel, [inputs[place] for place in places], own)
        if self.kernel is None:
            return
        own_scalars = self.job.scalars_of_targets(scalars, torch.unbind_copy)
        for place, tensors in self.large:
            vectors = [inputs[place].reshape(-1), *(x.view(-1) for x in tensors)]
            self.kernel(*(vector.detach() for vector in vectors), *own_scalars[place])


def _grouped(places: list[int], sizes: list[int]) -> Iterator[list[int]]:
    """Bucket by bucket."""
    group: list[int] = []
    filled = 0
    for place in places:
        if filled + sizes[place] > _BUCKET:
            yield group
            group, filled = [], 0
        group.append(place)
        filled += sizes[place]
    if group:
        yield group
