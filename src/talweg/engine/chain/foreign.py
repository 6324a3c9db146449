"""The stage of an optimizer that is not talweg's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

import keras

from talweg._core.keras_hooks import keras_private, patches
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.notices import Notices
from talweg._core.variables import widest_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.merging import standardize
from talweg.engine.chain.rate import Rate
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs, Rows

Seeing: TypeAlias = Callable[[keras.Optimizer, Context], AbstractContextManager[keras.Optimizer]]
"""Gives an optimizer, or a twin of it, whose public methods go by the context."""


def supplies_for(optimizer: keras.Optimizer) -> Supplies:
    return Supplies(Notices(), compiled_settings(), lambda: optimizer.variables)


def is_of_keras(optimizer: keras.Optimizer) -> bool:
    return bool(type(optimizer).__module__.startswith("keras."))


class ForeignStage(Stage):
    """Takes a step through the optimizer's public `apply`.

    Args:
        inner_seeing: For the optimizer that this one wraps, if there is one.
    """

    def __init__(self, optimizer: keras.Optimizer, inner_seeing: Seeing) -> None:
        super().__init__(supplies_for(optimizer))
        self.optimizer, self._inner_seeing = optimizer, inner_seeing
        stored = keras_private.StoredRate(optimizer, type(optimizer).learning_rate)
        # Keras gives a schedule the count of calls, not that of updates.
        self.rate = Rate(optimizer.name, stored, lambda: native.read(stored.counter), self.compiled)

    def receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        return pairs

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        before, variables = self.update_count(), [variable for _, variable in pairs]
        kept = [(v, native.copy(native.read(v))) for v in variables if id(v) in context.masks]
        self.compiled.note_use()
        with self.seeing(context, **self._live_decay()) as optimizer:
            native.in_replicas(
                lambda gradients: (
                    optimizer.apply(gradients, variables)
                    if gradients
                    else self.call_counter().assign_add(1)
                ),
                [standardize(g, v, False) if isinstance(g, Rows) else g for g, v in pairs],
            )
        for variable, old in kept:
            mask = context.masks[id(variable)]
            native.write(variable, native.where(mask, native.read(variable), old))
        return Outcome(self.update_count() != before)

    def _live_decay(self) -> dict[str, Tensor]:
        """Only Keras's own classes are known to take a tensor for `weight_decay`."""
        decay = self.optimizer.weight_decay
        if is_of_keras(self.optimizer) and isinstance(decay, float) and native.is_tracing():
            dtype = widest_dtype(keras_private.built_variables(self.optimizer))
            return {"weight_decay": self.compiled.number("weight_decay", decay, dtype)}
        return {}

    @contextmanager
    def seeing(self, context: Context, **replaced: Any) -> Iterator[keras.Optimizer]:
        """The optimizer, or a twin of it that shares its state and has the context's rate."""
        with ExitStack() as stack:
            rate = self.rate.at(context) if self.rate.differs_from_source else None
            inner = getattr(self.optimizer, "inner_optimizer", None)
            if context.clock is not None and inner is not None:
                replaced["inner_optimizer"] = stack.enter_context(
                    self._inner_seeing(inner, context)
                )
            if rate is None and not replaced:
                yield self.optimizer
            else:
                yield stack.enter_context(patches.twin_at_rate(self.optimizer, rate, replaced))

    def update_count(self) -> Tensor:
        return native.copy(native.tensor(self.optimizer.iterations))

    def call_counter(self) -> Variable:
        return keras_private.call_counter(self.optimizer)

    def calls_per_update(self) -> int:
        return int(self.optimizer.gradient_accumulation_steps or 1)

    def loss_scale_factor(self) -> float | None:
        factor: float | None = self.optimizer.loss_scale_factor
        return factor

    def accumulators(self) -> dict[int, Variable]:
        return keras_private.accumulators(self.optimizer)

    def rates(self) -> list[Rate]:
        return [self.rate]

    def get_rate(self, context: Context) -> Tensor:
        with self.seeing(context) as optimizer:
            return optimizer.learning_rate

    def set_rate(self, value: Any, context: Context) -> None:
        self.rate.set(value, context)
