"""The stage of several optimizers, each with its own variables, that act as one."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from talweg._core import checks
from talweg._core.variables import is_overwritten, working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain import clipping
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.merging import standardize
from talweg.engine.chain.rate import scale_together
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs, as_dense, scaled

SPANNING_OPTIONS = (*clipping.KINDS, "gradient_accumulation_steps", "loss_scale_factor")


class Spanning(NamedTuple):
    """The options that span all parts."""

    limits: clipping.Limits
    accumulation_steps: int | None
    loss_scale_factor: float | None

    @classmethod
    def of(cls, optimizer: keras.Optimizer) -> "Spanning":
        steps, factor = optimizer.gradient_accumulation_steps, optimizer.loss_scale_factor
        return cls(clipping.Limits.of(optimizer), steps, factor)


class PartsStage(Stage):
    """Every part is called at every step, with or without gradients, so all count the same updates.

    Attributes:
        default: The part whose rate stands for all, if it has variables. Else the first one's does.
    """

    settings: Spanning

    def __init__(self, supplies: Supplies, counter: Variable) -> None:
        super().__init__(supplies)
        self._counter = counter
        self.default: Stage | None = None
        self.accumulation: Accumulation | None = None

    def divide(self, weights: list[Variable], parts: list[tuple[Stage, list[Variable]]]) -> None:
        """From here on, these parts are beneath it, each with its share of the weights."""
        self.weights, self.beneath = weights, [stage for stage, _ in parts]
        self._places: dict[int, list[int]] = {id(weight): [] for weight in weights}
        for place, (_, own) in enumerate(parts):
            for weight in own:
                self._places[id(weight)].append(place)

    def check_settings(self) -> None:
        steps = sorted({stage.calls_per_update() for stage in self.beneath})
        if (own := self.settings.accumulation_steps) and steps != [1]:
            checks.reject("gradient_accumulation_steps", own, "left out, as a part accumulates")
        if any(self.settings.limits) and len(steps) > 1:
            raise ValueError(
                "To be clipped together, all parts must accumulate the same number of batches. "
                f"Received: gradient_accumulation_steps of {steps}"
            )

    def _split(self, pairs: Pairs) -> list[Pairs]:
        split: list[Pairs] = [[] for _ in self.beneath]
        for pair in pairs:
            for place in self._places[id(pair[1])]:
                split[place].append(pair)
        return split

    def _needs_sums(self) -> bool:
        return bool(self.accumulation or any(self.settings.limits))

    def receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        # A variable with several optimizers is received by each of them, in `_update`.
        single = [pair for pair in pairs if len(self._places[id(pair[1])]) == 1]
        received = {
            id(variable): gradient
            for stage, own in zip(self.beneath, self._split(single), strict=True)
            for gradient, variable in stage.receive(own, may_repeat and not self._needs_sums())
        }
        return [(received.get(id(v), g), v) for g, v in pairs if self._places[id(v)]]

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        self.compiled.note_use()
        before, calls = self.update_count(), native.read_counter(self._counter)
        if self._needs_sums():
            tables = {id(table) for table in self.tables()}
            pairs = [(standardize(g, v, id(v) in tables), v) for g, v in pairs]
        # Only a call that is one update of every part can share its pass.
        if any(stage.calls_per_update() > 1 for stage in self.beneath):
            context = replace(context, averages=None)
        written: frozenset[int] = frozenset()
        if self.accumulation:
            self.accumulation.run(self, pairs, context, self._update)
        else:
            written = self._update(pairs, context)
        native.write_counter(self._counter, calls + 1)
        return Outcome(self.calls_per_update() == 1 or self.update_count() != before, written)

    def _update(self, pairs: Pairs, context: Context) -> frozenset[int]:
        if any(self.settings.limits):
            is_summed_beneath = self.beneath[0].calls_per_update() > 1
            pairs = self._clip_sums(pairs, context) if is_summed_beneath else self._clipped(pairs)
        written: frozenset[int] = frozenset()
        is_shared = any(len(places) > 1 for places in self._places.values())
        for stage, own in zip(self.beneath, self._split(pairs), strict=True):
            if is_shared:
                stage.step(stage.receive(own), replace(context, averages=None))
            else:
                written |= stage.step(own, context).written
        return written

    def _clipped(self, pairs: Pairs) -> Pairs:
        """The parts take off the loss scale later."""
        trained = [pair for pair in pairs if not is_overwritten(pair[1])]
        times = self.settings.loss_scale_factor or 1.0
        gradients = clipping.clipped([g for g, _ in trained], self.settings.limits, times)
        clipped = {id(v): g for g, (_, v) in zip(gradients, trained, strict=True)}
        return [(clipped.get(id(v), g), v) for g, v in pairs]

    def _clip_sums(self, pairs: Pairs, context: Context) -> Pairs:
        """Where the parts accumulate: on the last micro-batch, clip their sums in its place."""
        stage, sums = self.beneath[0], self.accumulators()
        trained = [v for v in self.weights if self._places[id(v)] and not is_overwritten(v)]
        trained = [variable for variable in trained if id(variable) not in context.frozen]
        if any(id(variable) not in sums for variable in trained):
            raise ValueError(
                "Parts that accumulate beneath a wrapper cannot be clipped together. Give "
                "`gradient_accumulation_steps` to a `Partition` instead of to its parts."
            )
        for table in self.tables():
            self.notices.slow_path(
                table,
                "clipping reads the whole of the sums that its part accumulates. Give "
                "`gradient_accumulation_steps` to a `Partition` instead of to its parts.",
            )
        steps, factor = stage.calls_per_update(), self.settings.loss_scale_factor or 1.0
        calls = native.read_counter(stage.call_counter())
        is_due, latest = (calls + 1) % steps == 0, {id(v): g for g, v in pairs}

        def clip() -> None:
            totals = [native.tensor(native.read(sums[id(v)]), working_dtype(v)) for v in trained]
            totals = [
                total + as_dense(latest[id(v)], v) / factor if id(v) in latest else total
                for total, v in zip(totals, trained, strict=True)
            ]
            totals = clipping.clipped(totals, self.settings.limits, steps)
            for total, v in zip(totals, trained, strict=True):
                native.write(sums[id(v)], total)

        native.run_if(is_due, clip, list(sums.values()))
        share = native.placed(native.tensor(~is_due, "float32"))
        return [(g if is_overwritten(v) else scaled(g, share), v) for g, v in pairs]

    def update_count(self) -> Tensor:
        return native.read_counter(self._counter) // self.calls_per_update()

    def call_counter(self) -> Variable:
        return self._counter

    def calls_per_update(self) -> int:
        """A call is a real update if it is one for any part."""
        of_parts = math.gcd(*(stage.calls_per_update() for stage in self.beneath))
        return int(self.settings.accumulation_steps or of_parts or 1)

    def loss_scale_factor(self) -> float | None:
        return self.settings.loss_scale_factor

    def leading(self) -> Stage:
        if not self.beneath:
            raise AttributeError("The optimizer has no parts, and so no rate, until it is built.")
        return next((stage for stage in self.beneath if stage is self.default), self.beneath[0])

    def set_rate(self, value: Any, context: Context) -> None:
        scale_together(self.rates(), value, lambda: self.get_rate(context))

    def quiet_tables(self) -> list[Variable]:
        return [table for table in super().quiet_tables() if len(self._places[id(table)]) == 1]
