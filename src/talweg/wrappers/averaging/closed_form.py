"""The base of the averages that are linear in the weights."""

from abc import abstractmethod
from functools import cache

from talweg._core.variables import working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine import RuleOptimizer
from talweg.engine.base import Pairs
from talweg.engine.dense_steps import Riders
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.weight_average import Average
from talweg.wrappers.base import OptimizerWrapper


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
        return [] if self._has_own_op() else OptimizerWrapper.quiet_tables(self)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._riders = Riders(
            {id(entry.weight): entry.average for entry in self._by_steps},
            lambda before, dtype: self.share(before, before + 1, dtype),
        )

    def step_and_average(self, pairs: Pairs) -> None:
        inner = self.inner_optimizer
        # Each call must be one update that leaves the weights as the rule gave them.
        may_ride = (
            isinstance(inner, RuleOptimizer)
            and not (inner.gradient_accumulation_steps or inner.use_ema or self._has_own_op())
            and inner.jit_compile == self.jit_compile
        )
        if not may_ride:
            super().step_and_average(pairs)
            return
        inner.dense_steps.riders = self._riders
        try:
            before = self.apply_inner(pairs)
        finally:
            inner.dense_steps.riders = None
        done = inner.dense_steps.written
        self.update_averages([e for e in self._by_steps if id(e.average) not in done], before)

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

        for place in self._fusion.run(self, entries, [], lambda d: [share(d)], _kind, job_for):
            entry = entries[place]
            new = native.blend(native.read(entry.average), entry.read_weight(), share(entry.dtype))
            native.write(entry.average, new)


def _kind(entry: Average) -> str | None:
    """A half-precision weight, which has a stash, is not fused."""
    return entry.dtype if entry.stash is None else None
