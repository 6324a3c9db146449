"""An optimizer as the one that holds it sees it between steps: talweg's, Keras's, or parts."""

from contextlib import AbstractContextManager
from typing import Any

import keras

from talweg._core import checks, keras_versions
from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable
from talweg.engine.chain.accumulation import Accumulation
from talweg.engine.chain.context import Context
from talweg.engine.chain.foreign import ForeignStage, is_of_keras, supplies_for
from talweg.engine.chain.parts import SPANNING_OPTIONS, PartsStage, Spanning
from talweg.engine.chain.stage import Stage
from talweg.engine.facade import compat
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.options import checked_options
from talweg.engine.state.waiting import NamedState
from talweg.engine.update import ema


class Held:
    """One of talweg's own. Subclasses make other optimizers look the same.

    Attributes:
        variables: For a part, its share of the weights.
    """

    def __init__(self, optimizer: RowAwareOptimizer, stage: Stage) -> None:
        self.optimizer, self.stage = optimizer, stage
        self.variables: list[Variable] = []

    def build(self, variables: list[Variable], holder: RowAwareOptimizer | None) -> None:
        """Create the state. What a foreign optimizer has no room for is added to `holder`."""
        if holder is not None:
            self.optimizer.__dict__["_holders_variables"] = holder._all_variables
        self.optimizer.build(variables)

    def start(self) -> None:
        self.optimizer._start()

    def set_option(self, name: str, value: Any) -> None:
        """One of the options that all of Keras's optimizers have."""
        setattr(self.optimizer, name, value)

    def end_fit(self, variables: list[Variable]) -> None:
        self.optimizer.finalize_variable_values(variables)

    def keeps_live_weights(self) -> bool:
        return self.optimizer._keeps_live_weights()

    def named_state(self) -> NamedState:
        return self.optimizer.named_state()

    def load_named_state(self, state: NamedState) -> None:
        self.optimizer.load_named_state(state)


def held(optimizer: keras.Optimizer) -> Held:
    """For a foreign optimizer the result has state, so keep it."""
    if isinstance(optimizer, RowAwareOptimizer):
        return Held(optimizer, compat.attached(optimizer, optimizer._stage, is_entered=False))
    if keras_versions.is_multi_optimizer(optimizer):
        return KerasParts(optimizer)
    return _Foreign(optimizer, ForeignStage(optimizer, _seeing))


def _seeing(optimizer: keras.Optimizer, context: Context) -> AbstractContextManager[Any]:
    if isinstance(optimizer, RowAwareOptimizer):
        return compat.context_waiting(optimizer, context)
    return ForeignStage(optimizer, _seeing).seeing(context)


class _Foreign(Held):
    stage: ForeignStage

    def build(self, variables: list[Variable], holder: RowAwareOptimizer | None) -> None:
        if not self.optimizer.built:
            self.optimizer.build(variables)
        if holder is not None:
            self.stage.rate.add_scale_variable(holder)

    def start(self) -> None:
        """Keras's state does not start from the weights."""

    def keeps_live_weights(self) -> bool:
        return False

    def set_option(self, name: str, value: Any) -> None:
        if value != getattr(self.optimizer, name):
            setattr(self.optimizer, name, value)
            self.stage.compiled.change(name, value)

    def end_fit(self, variables: list[Variable]) -> None:
        if self.optimizer.use_ema and is_of_keras(self.optimizer):
            ema.overwrite_weights(self.optimizer, variables)
        else:
            super().end_fit(variables)

    def named_state(self) -> NamedState:
        return self.stage.rate.named_state()

    def load_named_state(self, state: NamedState) -> None:
        # A scale that has a variable is also stored by position, and in older files only so.
        rate = self.stage.rate
        rate.load_named_state(state, 1.0 if rate.scale_variable is None else rate.scale)


class Parts(Held):
    """The optimizers among which `optimizer` divides its variables, with the stage for them all.

    Args:
        parts: Their `variables` are filled in before the build.
        default: The one whose rate stands for all.
    """

    stage: PartsStage

    def __init__(
        self,
        optimizer: keras.Optimizer,
        stage: PartsStage,
        parts: list[keras.Optimizer],
        default: keras.Optimizer | None,
    ) -> None:
        super().__init__(optimizer, stage)
        self.parts, self.default = list(map(held, parts)), default
        self._divide([], self.parts)

    def _divide(self, variables: list[Variable], active: list[Held]) -> None:
        self.active = active  # after the build, those that have variables
        self.stage.divide(variables, [(part.stage, part.variables) for part in active])
        self.stage.default = next((p.stage for p in active if p.optimizer is self.default), None)

    def build(self, variables: list[Variable], holder: RowAwareOptimizer | None) -> None:
        self._divide(variables, [part for part in self.parts if part.variables])
        for part in self.active:
            part.build(part.variables, holder)
        self.stage.check_settings()
        if steps := self.stage.settings.accumulation_steps:
            lazy, sums = (
                set(map(id, self.stage.tables())),
                keras_private.accumulators(self.optimizer),
            )
            tables = [variable for variable in variables if id(variable) in lazy]
            self.stage.accumulation = Accumulation(steps, sums, tables, self.optimizer)

    def start(self) -> None:
        for part in self.active:
            part.start()

    def end_fit(self, variables: list[Variable]) -> None:
        wanted = {id(variable) for variable in variables}
        for part in self.active:
            if own := [variable for variable in part.variables if id(variable) in wanted]:
                part.end_fit(own)

    def keeps_live_weights(self) -> bool:
        return any(part.keeps_live_weights() for part in self.active)

    def named_state(self) -> NamedState:
        return {
            f"part_{place}_{name}": value
            for place, part in enumerate(self.parts)
            for name, value in part.named_state().items()
        }

    def load_named_state(self, state: NamedState) -> None:
        for place, part in enumerate(self.parts):
            prefix = f"part_{place}_"
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            part.load_named_state(own)


class _KerasPartsStage(PartsStage):
    """Keras's optimizer tells nobody of a changed setting, so each is read when it is needed."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        super().__init__(supplies_for(optimizer), keras_private.call_counter(optimizer))
        self._optimizer = optimizer

    @property
    def settings(self) -> Spanning:  # type: ignore[override]
        return Spanning.of(self._optimizer)


class KerasParts(Parts):
    """The `apply` of Keras's `MultiOptimizer` would make every gradient dense, and has no rate."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        stage, default = _KerasPartsStage(optimizer), keras_private.default_part(optimizer)
        super().__init__(optimizer, stage, optimizer.optimizers, default)

    def build(self, variables: list[Variable], holder: RowAwareOptimizer | None) -> None:
        self.optimizer.build(variables)
        # A function that maps variables to optimizers shows them only now.
        self.parts += map(held, self.optimizer.optimizers[len(self.parts) :])
        built = keras_private.built_variables(self.optimizer)
        places = [keras_private.part_place(self.optimizer, variable) for variable in built]
        for place, part in enumerate(self.parts):
            part.variables = [v for v, own in zip(built, places, strict=True) if own == place]
        # Files of release 0.1 hold no variable for a part's scale.
        super().build(built, holder=None)

    def set_option(self, name: str, value: Any) -> None:
        old = getattr(self.optimizer, name)
        setattr(self.optimizer, name, checked_spanning_option(name, value))
        try:
            self.stage.check_settings()
        except ValueError:
            setattr(self.optimizer, name, old)
            raise
        if value != old:
            self.stage.compiled.change(name, value)


def checked_spanning_option(name: str, value: Any) -> Any:
    if name not in SPANNING_OPTIONS and value is not None:
        spanning = ", ".join(SPANNING_OPTIONS)
        checks.reject(name, value, f"given to a part; the options that span all are {spanning}")
    return checked_options({name: value})[name] if name in SPANNING_OPTIONS else value
