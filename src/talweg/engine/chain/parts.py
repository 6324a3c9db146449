"""Several optimizers, each with its own variables, that act as one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.notices import Notices
from talweg._core.variables import is_overwritten, working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain import clipping
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.rate import scale_together
from talweg.engine.chain.stage import Stage
from talweg.engine.gradients import as_dense, scaled, standardize
from talweg.engine.options import checked_options
from talweg.engine.state.storage import NamedState
from talweg.engine.tables import TablePath, with_slow_paths
from talweg.engine.update.parameter import Parameter, Update


@dataclass(eq=False)
class Part:
    optimizer: Any
    stage: Stage
    variables: list[Variable] = field(default_factory=list)


class Parts(Stage):
    """The stage behind `Partition`, Addons' `MultiOptimizer`, and Keras's under a wrapper.

    Every part is called at every step, with or without gradients, so all count the same updates.

    Args:
        owner: The optimizer that has the call counter, and the options that span all parts.
        parts: Their variables are filled in before the build.
        default: The optimizer whose rate stands for all; the first if None or without variables.
    """

    def __init__(self, owner: Any, parts: list[Part], notices: Notices, default: Any) -> None:
        self.owner, self.parts = owner, parts
        self._notices, self.default = notices, default
        self._settings = native.compiled_settings()
        self._accumulation: Accumulation | None = None
        self._is_built = False

    def active(self) -> list[Part]:
        """After the build, those that have variables."""
        return [part for part in self.parts if part.variables or not self._is_built]

    def _beneath(self) -> Sequence[Stage]:
        return [part.stage for part in self.active()]

    def _build(self, variables: list[Variable], holder: Any) -> None:
        self._is_built, self._all = True, variables
        self._places: dict[int, list[int]] = {id(variable): [] for variable in variables}
        for place, part in enumerate(self.active()):
            part.stage._build(part.variables, holder)
            for variable in part.variables:
                self._places[id(variable)].append(place)
        self.check_options()
        if self.owner.gradient_accumulation_steps:
            tables = {id(table) for table in self.tables()}
            self._parameters = {
                id(v): Parameter(v, working_dtype(v), id(v) in tables, {}) for v in variables
            }
            self._accumulation = Accumulation(self.owner, list(self._parameters.values()))

    def check_options(self) -> None:
        steps = sorted({stage._calls_per_update() for stage in self._beneath()})
        if self.owner.gradient_accumulation_steps and steps != [1]:
            own = self.owner.gradient_accumulation_steps
            checks.reject("gradient_accumulation_steps", own, "left out, as a part accumulates")
        if clipping.clips(self.owner) and len(steps) > 1:
            raise ValueError(
                "To be clipped together, all parts must accumulate the same number of batches. "
                f"Received: gradient_accumulation_steps of {steps}"
            )

    def _split(self, pairs: Pairs) -> list[Pairs]:
        split: list[Pairs] = [[] for _ in self.active()]
        for pair in pairs:
            for place in self._places[id(pair[1])]:
                split[place].append(pair)
        return split

    def _receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        may_repeat = may_repeat and not (self._accumulation or clipping.clips(self.owner))
        # A variable with several optimizers is received by each of them, in `_update`.
        single = [pair for pair in pairs if len(self._places[id(pair[1])]) == 1]
        received = {
            id(variable): gradient
            for stage, own in zip(self._beneath(), self._split(single), strict=True)
            for gradient, variable in stage._receive(own, may_repeat)
        }
        return [(received.get(id(v), g), v) for g, v in pairs if self._places[id(v)]]

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        self._settings.note_use()
        before, counter = self._update_count(), self._call_counter()
        calls = native.read_counter(counter)
        if self._accumulation or clipping.clips(self.owner):
            tables = {id(table) for table in self.tables()}
            pairs = [(standardize(g, v, id(v) in tables), v) for g, v in pairs]
        # Only a call that is one update of every part can share its pass.
        if self._accumulation or any(s._calls_per_update() > 1 for s in self._beneath()):
            context = replace(context, averages=None)
        written: frozenset[int] = frozenset()
        if self._accumulation:
            self._accumulate(self._accumulation, pairs, calls, context)
        else:
            written = self._update(pairs, context)
        native.write_counter(counter, calls + 1)
        return Outcome(self._calls_per_update() == 1 or self._update_count() != before, written)

    def _accumulate(
        self, accumulation: Accumulation, pairs: Pairs, calls: Tensor, context: Context
    ) -> None:
        def update(updates: list[Update]) -> None:
            means = [(u.gradient, u.parameter.variable) for u in updates]
            masks = {
                id(u.parameter.variable): u.mask
                for u in updates
                if u.mask is not None and not u.parameter.is_table
            }
            self._update(means, replace(context, masks={**context.masks, **masks}))

        accumulation.run({self._parameters[id(v)]: g for g, v in pairs}, calls, update, context)

    def _update(self, pairs: Pairs, context: Context) -> frozenset[int]:
        if clipping.clips(self.owner):
            is_summed_beneath = self._beneath()[0]._calls_per_update() > 1
            pairs = self._clip_sums(pairs, context) if is_summed_beneath else self._clipped(pairs)
        written: frozenset[int] = frozenset()
        is_shared = any(len(places) > 1 for places in self._places.values())
        for stage, own in zip(self._beneath(), self._split(pairs), strict=True):
            if is_shared:
                stage._step(stage._receive(own), replace(context, averages=None))
            else:
                written |= stage._step(own, context).written
        return written

    def _clipped(self, pairs: Pairs, times: float = 1.0) -> Pairs:
        """Clip gradients that are `times` their mean. The parts take off the loss scale later."""
        trained = [pair for pair in pairs if not is_overwritten(pair[1])]
        times *= self.owner.loss_scale_factor or 1.0
        gradients = clipping.clipped([gradient for gradient, _ in trained], self.owner, times)
        clipped = {id(v): g for g, (_, v) in zip(gradients, trained, strict=True)}
        return [(clipped.get(id(v), g), v) for g, v in pairs]

    def _clip_sums(self, pairs: Pairs, context: Context) -> Pairs:
        """Where the parts accumulate: on the last micro-batch, clip their sums in its place."""
        stage, sums = self._beneath()[0], self._accumulators()
        trained = [v for v in self._all if self._places[id(v)] and not is_overwritten(v)]
        trained = [variable for variable in trained if id(variable) not in context.frozen]
        if any(id(variable) not in sums for variable in trained):
            raise ValueError(
                "Parts that accumulate beneath a wrapper cannot be clipped together. Give "
                "`gradient_accumulation_steps` to a `Partition` instead of to its parts."
            )
        for table in self.tables():
            self._notices.slow_path(
                table,
                "clipping reads the whole of the sums that its part accumulates. Give "
                "`gradient_accumulation_steps` to a `Partition` instead of to its parts.",
            )
        steps, factor = stage._calls_per_update(), self.owner.loss_scale_factor or 1.0
        calls = native.read_counter(stage._call_counter())
        is_due, latest = (calls + 1) % steps == 0, {id(v): g for g, v in pairs}

        def clip() -> None:
            totals = [native.tensor(native.read(sums[id(v)]), working_dtype(v)) for v in trained]
            totals = [
                total + as_dense(latest[id(v)], v) / factor if id(v) in latest else total
                for total, v in zip(totals, trained, strict=True)
            ]
            for total, v in zip(clipping.clipped(totals, self.owner, steps), trained, strict=True):
                native.write(sums[id(v)], total)

        native.run_if(is_due, clip, list(sums.values()))
        share = native.placed(native.tensor(~is_due, "float32"))
        return [(g if is_overwritten(v) else scaled(g, share), v) for g, v in pairs]

    def _update_count(self) -> Tensor:
        return native.read_counter(self._call_counter()) // self._calls_per_update()

    def _call_counter(self) -> Variable:
        return keras_private.call_counter(self.owner)

    def _calls_per_update(self) -> int:
        """A call is a real update if it is one for any part."""
        steps = self.owner.gradient_accumulation_steps
        return int(steps or math.gcd(*(s._calls_per_update() for s in self._beneath())) or 1)

    def _own_accumulators(self) -> dict[int, Variable]:
        """The sums that span all parts."""
        return keras_private.accumulators(self.owner)

    def leading(self) -> Part:
        """The part whose rate stands for all."""
        active = self.active()
        if not active:
            raise AttributeError("The optimizer has no parts, and so no rate, until it is built.")
        return next((part for part in active if part.optimizer is self.default), active[0])

    def _get_rate(self, context: Context) -> Tensor:
        return self.leading().stage._get_rate(context)

    def _set_rate(self, value: Any, context: Context) -> None:
        scale_together(self._rates(), value, lambda: self._get_rate(context))

    def _get_option(self, name: str) -> Any:
        return getattr(self.owner, name)

    def _set_option(self, name: str, value: Any) -> None:
        """For an owner that is not ours, and so does not check its own settings."""
        old = self._get_option(name)
        setattr(self.owner, name, checked_spanning_option(name, value))
        try:
            self.check_options()
        except ValueError:
            setattr(self.owner, name, old)
            raise
        if value != old:
            self._settings.change(name, value)

    def _table_paths(self) -> list[TablePath]:
        return with_slow_paths(super()._table_paths(), self._notices)

    def _tables_moved_by_rows(self) -> list[Variable]:
        tables = super()._tables_moved_by_rows()
        return [table for table in tables if len(self._places[id(table)]) == 1]

    def _finish_fit(self, variables: list[Variable]) -> None:
        wanted = {id(variable) for variable in variables}
        for part in self.active():
            if own := [variable for variable in part.variables if id(variable) in wanted]:
                part.stage._finish_fit(own)

    def named_state(self) -> NamedState:
        return {
            f"part_{place}_{name}": value
            for place, part in enumerate(self.parts)
            for name, value in part.stage.named_state().items()
        }

    def load_named_state(self, state: NamedState) -> None:
        for place, part in enumerate(self.parts):
            prefix = f"part_{place}_"
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            part.stage.load_named_state(own)


SPANNING_OPTIONS = (*clipping.KINDS, "gradient_accumulation_steps", "loss_scale_factor")


def checked_spanning_option(name: str, value: Any) -> Any:
    if name not in SPANNING_OPTIONS and value is not None:
        spanning = ", ".join(SPANNING_OPTIONS)
        checks.reject(name, value, f"given to a part; the options that span all are {spanning}")
    return checked_options({name: value})[name] if name in SPANNING_OPTIONS else value
