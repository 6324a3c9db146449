"""All that is special about an optimizer that is not talweg's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import keras

from talweg._core import keras_versions
from talweg._core.keras_hooks import keras_private
from talweg._core.notices import Notices
from talweg._core.variables import widest_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.parts import Part, Parts
from talweg.engine.chain.rate import Rate
from talweg.engine.chain.stage import Stage
from talweg.engine.facade import released_hooks
from talweg.engine.gradients import Rows, standardize
from talweg.engine.state.storage import NamedState
from talweg.engine.update import ema


def stage_of(optimizer: Any) -> Stage:
    """Any Keras optimizer as a stage. For a foreign one the stage has state, so keep it."""
    if isinstance(optimizer, Stage):
        return released_hooks.own_stage(optimizer)
    if keras_versions.is_multi_optimizer(optimizer):
        return KerasMultiOptimizer(optimizer)
    return ForeignOptimizer(optimizer)


class ForeignOptimizer(Stage):
    """Takes a step through the optimizer's public `apply`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._settings = native.compiled_settings()
        calls = keras_private.call_counter(optimizer)  # what Keras gives a schedule
        accessor = type(optimizer).learning_rate
        self._rate = Rate(optimizer, accessor, lambda: native.read(calls), self._settings)

    def _build(self, variables: list[Variable], holder: Any) -> None:
        if not self.optimizer.built:
            self.optimizer.build(variables)
        if holder is not None:
            self._rate.add_scale_variable(holder)

    def _receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        return pairs

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        before, variables = self._update_count(), [variable for _, variable in pairs]
        kept = [(v, native.copy(native.read(v))) for v in variables if id(v) in context.masks]
        self._settings.note_use()
        with self._seeing(context, self._live_decay()) as optimizer:
            native.in_replicas(
                lambda gradients: (
                    optimizer.apply(gradients, variables)
                    if gradients
                    else keras_private.call_counter(optimizer).assign_add(1)
                ),
                [standardize(g, v, False) if isinstance(g, Rows) else g for g, v in pairs],
            )
        for variable, old in kept:
            mask = context.masks[id(variable)]
            native.write(variable, native.where(mask, native.read(variable), old))
        return Outcome(self._update_count() != before)

    def _live_decay(self) -> dict[str, Tensor]:
        """Only Keras's own classes are known to take a tensor for `weight_decay`."""
        decay = self.optimizer.weight_decay
        is_known = type(self.optimizer).__module__.startswith("keras.")
        if is_known and isinstance(decay, float) and native.is_tracing():
            dtype = widest_dtype(keras_private.built_variables(self.optimizer))
            return {"weight_decay": self._settings.number("weight_decay", decay, dtype)}
        return {}

    @contextmanager
    def _seeing(self, context: Context, replaced: dict[str, Any]) -> Iterator[Any]:
        """The optimizer, or a twin of it that shares its state and has the context's rate."""
        with ExitStack() as stack:
            rate = None
            if self._rate.differs_from_source(context):
                rate = self._rate.at(context)
            inner = getattr(self.optimizer, "inner_optimizer", None)
            if context.clock is not None and isinstance(inner, Stage):
                stack.enter_context(released_hooks.context_waiting(inner, context))
            elif context.clock is not None and inner is not None:
                seen = stack.enter_context(ForeignOptimizer(inner)._seeing(context, {}))
                replaced = replaced | {"inner_optimizer": seen}
            if rate is None and not replaced:
                yield self.optimizer
            else:
                yield stack.enter_context(keras_private.twin(self.optimizer, rate, replaced))

    def _update_count(self) -> Tensor:
        return native.copy(native.tensor(self.optimizer.iterations))

    def _call_counter(self) -> Variable:
        return keras_private.call_counter(self.optimizer)

    def _calls_per_update(self) -> int:
        return int(self.optimizer.gradient_accumulation_steps or 1)

    def _accumulators(self) -> dict[int, Variable]:
        return keras_private.accumulators(self.optimizer)

    def _rates(self) -> list[Rate]:
        return [self._rate]

    def _get_rate(self, context: Context) -> Tensor:
        with self._seeing(context, {}) as optimizer:
            return optimizer.learning_rate

    def _set_rate(self, value: Any, context: Context) -> None:
        self._rate.set(value, context)

    def _get_option(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def _set_option(self, name: str, value: Any) -> None:
        if value != getattr(self.optimizer, name):
            setattr(self.optimizer, name, value)
            self._settings.change(name, value)

    def _finish_fit(self, variables: list[Variable]) -> None:
        if self.optimizer.use_ema and type(self.optimizer).__module__.startswith("keras."):
            ema.overwrite_weights(self.optimizer, variables)
        else:
            self.optimizer.finalize_variable_values(variables)

    def named_state(self) -> NamedState:
        return self._rate.named_state()

    def load_named_state(self, state: NamedState) -> None:
        # A scale that has a variable is also stored by position, and in older files only so.
        is_loaded = self._rate.scale_variable is not None
        self._rate.load_named_state(state, self._rate.scale if is_loaded else 1.0)


class KerasMultiOptimizer(Parts):
    """Keras's own `apply` would make every gradient dense, and has neither clock nor rate."""

    def __init__(self, optimizer: Any) -> None:
        default = keras_private.default_part(optimizer)
        parts = [Part(part, stage_of(part)) for part in optimizer.optimizers]
        super().__init__(optimizer, parts, Notices(), default)

    def _build(self, variables: list[Variable], holder: Any) -> None:
        self.owner.build(variables)
        # A function that maps variables to optimizers shows them only now.
        found = self.owner.optimizers[len(self.parts) :]
        self.parts += [Part(part, stage_of(part)) for part in found]
        built = keras_private.built_variables(self.owner)
        places = [keras_private.part_place(self.owner, variable) for variable in built]
        for place, part in enumerate(self.parts):
            part.variables = [v for v, own in zip(built, places, strict=True) if own == place]
        # Files of release 0.1 hold no variable for a part's scale.
        super()._build(built, holder=None)


def _show_the_loss_to_parts(cls: Any) -> None:
    """The one change to a class of Keras's, without which its parts' tables would be slow on torch.

    There, a gradient is sparse only if its optimizer has seen the loss. `MultiOptimizer` keeps the
    loss to itself, and its parts cannot tell that they have a holder.
    """
    original = cls.scale_loss

    @wraps(original)
    def scale_loss(self: Any, loss: Tensor) -> Tensor:
        if keras_versions.is_multi_optimizer(self):
            ours = [part for part in self.optimizers if isinstance(part, Stage)]
            native.expect_rows([table for part in ours for table in part.tables()], loss)
        return original(self, loss)

    cls.scale_loss = scale_loss


if keras.backend.backend() == "torch" and hasattr(keras.optimizers, "MultiOptimizer"):
    _show_the_loss_to_parts(keras.optimizers.MultiOptimizer)


def checked_inner(optimizer: Any, holder_name: str) -> Any:
    """An optimizer that another is to hold."""
    inner = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise TypeError(
            f"{holder_name} wraps a Keras optimizer: an instance or a name. "
            f"Received: optimizer={optimizer!r}"
        )
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"{holder_name} cannot wrap a LossScaleOptimizer, since `mixed_float16` would add a "
            "second one. Loss scaling goes outermost, and once: "
            f"`LossScaleOptimizer({holder_name.replace('LossScaleOptimizer', '')}(optimizer))`."
        )
    return inner
