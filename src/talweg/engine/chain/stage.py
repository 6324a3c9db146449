"""One link in the path of an update: a wrapper, a set of parts, a rule, or a foreign optimizer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from talweg._core.notices import Notices
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import CompiledSettings
from talweg.engine.chain.context import Context, Outcome, SharedAverages
from talweg.engine.chain.rate import Rate
from talweg.engine.gradients import Pairs
from talweg.engine.tables import TablePath


class Supplies(NamedTuple):
    """What every stage is given, in place of its optimizer.

    Attributes:
        state: Lists the variables that the stage and those beneath it may write, but for weights.
    """

    notices: Notices
    compiled: CompiledSettings
    state: Callable[[], list[Variable]]


class Stage:
    """All that one stage may ask of the next. By default, it asks the stages beneath in turn.

    Attributes:
        weights: Those that it is built for.
        outside: The stage as others see it: itself, unless a subclass of its optimizer has hooks.
    """

    reads_gradients = True

    def __init__(self, supplies: Supplies, *beneath: "Stage") -> None:
        self.notices, self.compiled, self._state = supplies
        self.beneath: Sequence[Stage] = beneath
        self.weights: list[Variable] = []
        self.outside: Stage = self

    def walk(self) -> Iterator["Stage"]:
        """This stage and all beneath it, each before those that it calls."""
        yield self
        for stage in self.beneath:
            yield from stage.walk()

    def leading(self) -> "Stage":
        """The stage beneath whose rate stands for this one's."""
        return self.beneath[0]

    def own_context(self, context: Context) -> Context:
        """The context as the stages beneath see it."""
        return context

    def receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        """Give checked gradients the form that their rule works on: touched rows, or dense.

        `may_repeat` says that no stage above reads them, so a kernel may be left to sum the ids.
        """
        return self.beneath[0].receive(pairs, may_repeat and not self.reads_gradients)

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        """Take received gradients: none is None, and the replicas are summed."""
        return self.pass_on(pairs, context)

    def pass_on(
        self, pairs: Pairs, context: Context, averages: SharedAverages | None = None
    ) -> Outcome:
        """Averages from above are of the weights as this stage leaves them, and stop here."""
        self.compiled.note_use()
        if averages is not context.averages:
            context = replace(context, averages=averages)
        return self.beneath[0].step(pairs, self.own_context(context))

    def run_if(self, condition: Tensor, action: Callable[[], Any], context: Context) -> None:
        """Run an action that may write to the weights and to the state."""
        if condition is True:
            action()
            return
        weights = [weight for weight in self.weights if id(weight) not in context.frozen]
        native.run_if(condition, action, [*weights, *self._state()])

    def settle(self, frozen: frozenset[int] = frozenset()) -> None:
        """Bring lazily kept state up to date, because weights are about to be overwritten."""
        for stage in self.beneath:
            stage.settle(frozen)

    def update_count(self) -> Tensor:
        """`iterations` as it is now. On torch it is on the host, so branching on it is free."""
        return self.beneath[0].update_count()

    def call_counter(self) -> Variable:
        """Counts micro-batches too."""
        return self.beneath[0].call_counter()

    def calls_per_update(self) -> int:
        return self.beneath[0].calls_per_update()

    def loss_scale_factor(self) -> float | None:
        return self.beneath[0].loss_scale_factor()

    def accumulators(self) -> dict[int, Variable]:
        """The sums of pending micro-batches, by the `id` of their weights."""
        return {k: v for stage in self.beneath for k, v in stage.accumulators().items()}

    def rates(self) -> list[Rate]:
        return [rate for stage in self.beneath for rate in stage.rates()]

    def get_rate(self, context: Context) -> Tensor:
        return self.leading().get_rate(self.own_context(context))

    def set_rate(self, value: Any, context: Context) -> None:
        self.leading().set_rate(value, self.own_context(context))

    def tables(self) -> list[Variable]:
        return [table for stage in self.beneath for table in stage.tables()]

    def quiet_tables(self) -> list[Variable]:
        """The tables whose rows change only when a gradient has them, or after `settle`."""
        return [table for stage in self.beneath for table in stage.quiet_tables()]

    def table_paths(self) -> list[TablePath]:
        return [self._as_seen_here(path) for stage in self.beneath for path in stage.table_paths()]

    def _as_seen_here(self, path: TablePath) -> TablePath:
        reason = self.notices.slow_paths.get(id(path.table))
        return TablePath(path.table, "whole", reason) if reason else path
