"""Handing dense updates to the back end in batches of one kind, for it to fuse."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import keras

from talweg.backend import Tensor, native
from talweg.backend.protocol import FusedJob, Runner


class _Batch(NamedTuple):
    places: list[int]
    runner: Runner
    dtype: str


class Fusion:
    """A plan for the members of a step, which it knows by their places.

    Args:
        kinds: Equal for members that can share a job; None for one that has none.
        job_for: The job for members of one kind, and its dtype.

    Attributes:
        left: The members that are not fused.
        written: The `id`s of the variables that are.
    """

    def __init__(
        self, kinds: Sequence[Hashable | None], job_for: Callable[[list[int]], tuple[FusedJob, str]]
    ) -> None:
        by_kind = defaultdict(list)
        for place, kind in enumerate(kinds):
            by_kind[kind].append(place)
        self.left, self.written = by_kind.pop(None, []), frozenset[int]()
        self._batches = []
        for places in by_kind.values():
            job, dtype = job_for(places)
            if runner := native.fuse(job):
                self.written |= {id(variable) for each in job.targets for variable in each}
                self._batches.append(_Batch(places, runner, dtype))
            else:
                self.left += places

    @property
    def is_costly(self) -> bool:
        """Whether making it has called a compiler that cannot reuse its earlier work."""
        return (
            bool(self._batches) and keras.backend.backend() != "torch" and not native.is_tracing()
        )

    def run(self, inputs: Sequence[Tensor], scalars: Callable[[str], list[Tensor]]) -> None:
        """There are no `inputs` if the jobs have sources. `scalars` takes a dtype."""
        for places, runner, dtype in self._batches:
            runner([inputs[place] for place in places] if inputs else [], scalars(dtype))
