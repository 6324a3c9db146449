"""One weight with its average."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from talweg._core import memory
from talweg._core.memory import Array
from talweg.backend import Tensor, Variable, kernels, native
from talweg.backend.protocol import IdsAndValues
from talweg.backend.row_kernels import RowJob
from talweg.engine.gradients import along_rows
from talweg.engine.update.plans import Plans
from talweg.engine.update.rows import constants_of
from talweg.kernels.program import Recorder, Traced

Share: TypeAlias = Callable[[Tensor, Tensor, str], Tensor]
"""(since, until, dtype) to the share in the average of a weight that was constant meanwhile."""

_EQUAL = 2**30
"""In a large table, the clock of a row whose average equals it, so that a swap passes it over."""

_ENTRIES_AT_ONCE = 2**19


@dataclass(eq=False)
class Average:
    """Swapping exchanges `weight` and `average`, so it needs no third copy.

    Attributes:
        row_clocks: For a table averaged lazily, the update that each row's average is as of.
        stash: Stands in for the average in a swap with a half-precision weight, which rounds.
        snapshots: Earlier values of the weight, if this kind of average keeps any.
    """

    weight: Variable
    average: Variable
    dtype: str
    row_clocks: Variable | None = None
    stash: Variable | None = None
    snapshots: list[Variable] = field(default_factory=list)

    def copies(self) -> list[Variable]:
        """All the state that belongs to the weight."""
        own = [v for v in (self.average, self.row_clocks, self.stash) if v is not None]
        return own + self.snapshots

    def restart_at(self, value: Tensor, now: Tensor) -> None:
        for copy in self.copies():
            if copy is self.row_clocks:
                self.set_clocks(now)
            else:
                memory.overwrite(copy, value)

    def read_weight(self) -> Tensor:
        return native.tensor(native.read(self.weight), self.dtype)

    def value(self, share: Share, now: Tensor) -> Tensor:
        """The up-to-date average, in memory of its own, while not swapped."""
        average = native.read(self.average)
        if self.row_clocks is None:
            return native.copy(average)
        shares = share(_not_after(native.read(self.row_clocks), now), now, self.dtype)
        return native.blend(average, self.read_weight(), along_rows(shares, len(average.shape)))

    def swapped_value(self) -> Tensor:
        return native.copy(native.read(self.weight if self.stash is None else self.average))

    def settle(self, share: Share, now: Tensor, keeps_weights: bool = False) -> None:
        """`keeps_weights`: no row will change before a step or another settling sees it."""
        if self.row_clocks is None:
            return
        if (average := memory.memory_of(self.average)) is None:
            native.write(self.average, self.value(share, now))
            self.set_clocks(now)
            return
        clocks = np.array(memory.on_host(native.read(self.row_clocks)))
        self._settle_in_place(average, clocks, share, now)
        if keeps_weights:
            self.row_clocks.assign(clocks)
        else:
            self.set_clocks(now)

    def _settle_in_place(self, average: Array, clocks: Array, share: Share, now: Tensor) -> None:
        weight = memory.on_host(native.read(self.weight))
        count = max(_ENTRIES_AT_ONCE // weight[0].size, 1)
        unsettled = np.flatnonzero(clocks != _EQUAL)
        for start in range(0, len(unsettled), count):
            ids = unsettled[start : start + count]
            rows = slice(ids[0], ids[-1] + 1) if ids[-1] - ids[0] < len(ids) else ids
            differs = (weight[rows] != average[rows]).reshape(len(ids), -1).any(axis=1)
            clocks[ids[~differs]] = _EQUAL
            if len(ids := ids[differs]):
                padded = np.resize(ids, count)  # JAX would compile anew for each other shape
                since = _not_after(native.tensor(clocks[padded].astype("int32")), now)
                shares = along_rows(share(since, now, self.dtype), weight.ndim)
                old, new = (native.tensor(x[padded].astype(self.dtype)) for x in (average, weight))
                average[ids] = memory.on_host(native.blend(old, new, shares))[: len(ids)]
                clocks[ids] = int(now)

    def set_clocks(self, now: Tensor) -> None:
        zeros = native.zeros_like(native.read(self.row_clocks))
        native.write(self.row_clocks, zeros + native.cast_like(now, zeros))

    def settle_rows(self, ids: Tensor, share: Share, now: Tensor) -> Tensor:
        """Fold in the rows' weights since their last change; return the ids to change them by."""
        since = _not_after(native.read_rows(self.row_clocks, ids), now)
        shares = along_rows(share(since, now, self.dtype), len(self.weight.shape))
        weight = native.tensor(native.read_rows(self.weight, ids), self.dtype)
        average = native.blend(native.read_rows(self.average, ids), weight, shares)
        native.write_rows(self.average, ids, average)
        ids = native.after([self.average], ids)
        native.write_rows(self.row_clocks, ids, native.zeros_like(since) + now)
        return ids

    def kernel(self) -> Traced:
        """For `settle_by_kernel`."""
        return _blend_kernel(is_narrow=self.stash is not None)

    def fill_stash(self) -> None:
        if self.stash is not None:
            native.write(self.stash, native.read(self.average))

    def swapped_pair(self) -> tuple[Variable, Variable]:
        return self.weight, self.average if self.stash is None else self.stash

    def forget_live_weight(self) -> None:
        """While swapped, make the average the weight that training goes on from."""
        weight, live = self.swapped_pair()
        memory.overwrite(live, native.read(weight))


def settle_by_kernel(
    tables: list[tuple[Average, Tensor]], share: Share, now: Tensor, plans: Plans
) -> None:
    """`Average.settle_rows` for several averages, each with its ids."""
    alike: dict[Traced, dict[Average, IdsAndValues]] = defaultdict(dict)
    for entry, ids in tables:
        since = _not_after(native.read_rows(entry.row_clocks, ids), now)
        shares = share(since, now, "float32")
        alike[entry.kernel()][entry] = ids, shares
        native.write_rows(
            entry.row_clocks, native.after([shares], ids), native.zeros_like(since) + now
        )
    for traced, own in alike.items():
        job = plans.of_members(list(own), "rows", partial(_job_for, traced, list(own)))
        kernels.update(job, list(own.values()), [native.tensor(now, "float32")], are_merged=True)


def _job_for(traced: Traced, entries: list[Average]) -> RowJob:
    columns = [[entry.weight, entry.average] for entry in entries]
    return RowJob(traced.program, constants_of([traced] * len(entries)), columns)


@cache
def _blend_kernel(is_narrow: bool) -> Traced:
    """`native.blend`, with each row's share in the place of a gradient. Any shapes would do."""
    recorder = Recorder(rows=3, width=2)
    share = recorder.gradient((3, 1))
    weight, average = recorder.column((3, 2), 0 if is_narrow else None), recorder.column((3, 2))
    moved = recorder.apply("lerp", average, weight, share)
    is_partial = recorder.apply("less", share, 1.0)
    return recorder.finish([weight, recorder.apply("where", is_partial, moved, weight)])


def _not_after(clocks: Tensor, now: Tensor) -> Tensor:
    """Users set `iterations` back, to start a schedule again."""
    return native.minimum(native.cast_like(clocks, now), now)
