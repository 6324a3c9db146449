"""The base of the averages that are linear in the weights."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache

from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine.update.fusion import Fusion
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.weight_average import Average


class ClosedFormAverage(AveragedOptimizerWrapper):
    """An average that is linear in the weights, so a row that stands still can be skipped."""

    @abstractmethod
    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        """The share in the average of a weight that stood still after update `since`."""

    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        until = native.cast_like(step, self._stage.now())
        return native.blend(average, weight, self.share(until - 1, until, working_dtype(weight)))

    def _is_linear(self) -> bool:
        return type(self).average_op is ClosedFormAverage.average_op

    def lazily_averaged(self) -> list[Variable]:
        return self._held.stage.quiet_tables() if self._is_linear() else []

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        if not self._is_linear():
            super().update_averages(entries, before)
            return
        # Without a real update the share is 0, so this needs no conditional.
        share = cache(lambda dtype: self.share(native.placed(before), self._stage.now(), dtype))
        for entry in self._left_by_fusion(entries, share):
            new = native.blend(native.read(entry.average), entry.read_weight(), share(entry.dtype))
            native.write(entry.average, new)

    def _left_by_fusion(
        self, entries: list[Average], share: Callable[[str], Tensor]
    ) -> list[Average]:
        def job_for(places: list[int]) -> tuple[FusedJob, str]:
            batch = [entries[place] for place in places]
            job = FusedJob(
                function=_blended,
                targets=[[entry.average] for entry in batch],
                borrowed=0,
                scalars=[share(batch[0].dtype)],
                is_element_wise=True,
                jit_compile=self.jit_compile,
                warn=self._notices.warn,
                sources=[entry.weight for entry in batch],
            )
            return job, batch[0].dtype

        if not (entries and native.can_fuse_now()):
            return entries
        # A half-precision weight, which has a stash, is not fused.
        kinds = [entry.dtype if entry.stash is None else None for entry in entries]
        fusion = self._stage.plans.of_members(
            entries, self.jit_compile, lambda: Fusion(kinds, job_for)
        )
        fusion.run([], lambda dtype: [share(dtype)])
        return [entries[place] for place in fusion.left]


def _blended(weight: Tensor, held: list[Tensor], shares: list[Tensor]) -> list[Tensor]:
    return [native.blend(held[0], weight, shares[0])]
