"""The stage that gives the schedules beneath it a count of epochs in place of their steps."""

from dataclasses import replace

from talweg.backend import Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs


class EpochStage(Stage):
    reads_gradients = False
    steps_per_epoch: int | None

    def __init__(self, supplies: Supplies, inner: Stage, epochs: Variable) -> None:
        super().__init__(supplies, inner)
        self._epochs = epochs

    def own_context(self, context: Context) -> Context:
        return replace(context, clock=native.read_counter(self._epochs))

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        outcome = self.pass_on(pairs, context, context.averages)
        if self.steps_per_epoch:
            has_ended = outcome.is_update & (self.update_count() % self.steps_per_epoch == 0)
            epochs = native.read_counter(self._epochs)
            native.write_counter(self._epochs, epochs + native.cast_like(has_ended, epochs))
        return outcome
