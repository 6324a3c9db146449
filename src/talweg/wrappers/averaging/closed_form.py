"""The base of the averages that are linear in the weights."""

from abc import abstractmethod
from functools import cache, partial
from types import MappingProxyType

from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine.chain.context import SharedAverages
from talweg.engine.facade.settings import fingerprint
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.weight_average import Average


class ClosedFormAverage(AveragedOptimizerWrapper):
    """An average that is linear in the weights, so a row that stands still can be skipped."""

    @abstractmethod
    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        """The share in the average of a weight that stood still after update `since`."""

    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        until = native.cast_like(step, self._now())
        return native.blend(average, weight, self.share(until - 1, until, working_dtype(weight)))

    def _has_own_op(self) -> bool:
        return type(self).average_op is not ClosedFormAverage.average_op

    def lazily_averaged(self) -> list[Variable]:
        return [] if self._has_own_op() else self._inner._tables_moved_by_rows()

    def _set_averages(self, averages: list[Average]) -> None:
        super()._set_averages(averages)
        # Read-only, so that Keras does not track the averages a second time.
        self._by_weight = MappingProxyType({id(e.weight): e.average for e in self._by_steps})

    def _shared_averages(self, before: Tensor) -> SharedAverages | None:
        if self._has_own_op():
            return None

        def share(dtype: str) -> Tensor:
            since = native.placed(before, self._swapped)
            return self.share(since, since + 1, dtype)

        return SharedAverages(self._by_weight, cache(share), self.jit_compile)

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        if self._has_own_op():
            super().update_averages(entries, before)
            return
        # Without a real update the share is 0, so this needs no conditional.
        share = cache(lambda dtype: self.share(native.placed(before), self._now(), dtype))

        def job_for(group: list[Average]) -> FusedJob:
            return FusedJob(
                function=lambda weight, held, shares: [native.blend(held[0], weight, shares[0])],
                targets=[[entry.average] for entry in group],
                borrowed=0,
                scalars=[share(group[0].dtype)],
                is_element_wise=True,
                jit_compile=self.jit_compile,
                warn=self._notices.warn,
                sources=[entry.weight for entry in group],
            )

        settings = partial(fingerprint, self)
        fused = self._fusion.run(settings, entries, [], lambda d: [share(d)], _kind, job_for)
        for place in fused.left:
            entry = entries[place]
            new = native.blend(native.read(entry.average), entry.read_weight(), share(entry.dtype))
            native.write(entry.average, new)


def _kind(entry: Average) -> str | None:
    """A half-precision weight, which has a stash, is not fused."""
    return entry.dtype if entry.stash is None else None
