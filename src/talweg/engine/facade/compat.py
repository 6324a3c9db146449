"""The hooks of release 0.1, for the subclasses that override them. No other class comes here.

Their signatures have no room for a context. So while one runs, the context waits in a context
variable, which only such an optimizer has.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras

from talweg._core.subclasses import overrides
from talweg.backend import Tensor, Variable
from talweg.engine.chain.context import NO_CONTEXT, Context, Outcome
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs

_HOOKS = (
    *("apply", "apply_pairs", "tables", "quiet_tables", "settle", "rate_scope"),
    *("learning_rate", "set_learning_rate"),
)


def attached(optimizer: keras.Optimizer, stage: Stage, is_entered: bool) -> Stage:
    """The optimizer's stage behind its hooks. `is_entered` says that its `apply` is running."""
    return _Hooked(optimizer, stage, is_entered) if overrides(type(optimizer), *_HOOKS) else stage


@contextmanager
def context_waiting(optimizer: keras.Optimizer, context: Context) -> Iterator[keras.Optimizer]:
    """A block in which the optimizer's public methods go by this context."""
    waiting = vars(optimizer).setdefault("_waiting", ContextVar("context", default=NO_CONTEXT))
    token = waiting.set(replace(context, averages=None))
    try:
        yield optimizer
    finally:
        waiting.reset(token)


def step_through(
    optimizer: keras.Optimizer,
    stage: Stage,
    hook: Callable[[Pairs], Any],
    pairs: Pairs,
    context: Context,
) -> Outcome:
    """Take a step by a hook that knows neither of a context nor of an outcome."""
    before = stage.update_count()
    with context_waiting(optimizer, context):
        hook(pairs)
    return Outcome(stage.update_count() != before)


class _Hooked(Stage):
    def __init__(self, optimizer: keras.Optimizer, stage: Stage, is_entered: bool) -> None:
        super().__init__(Supplies(stage.notices, stage.compiled, list), stage)
        self._optimizer = optimizer
        self._enters = not is_entered and overrides(type(optimizer), "apply")

    def receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        takes_raw_gradients = self._enters or overrides(type(self._optimizer), "apply_pairs")
        return pairs if takes_raw_gradients else super().receive(pairs)

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        return step_through(self._optimizer, self, self._apply, pairs, context)

    def _apply(self, pairs: Pairs) -> None:
        optimizer = self._optimizer
        if self._enters:
            optimizer.apply([g for g, _ in pairs], [variable for _, variable in pairs])
            return
        with optimizer.rate_scope() if overrides(type(optimizer), "rate_scope") else nullcontext():
            optimizer.apply_pairs(pairs)

    def get_rate(self, context: Context) -> Tensor:
        with context_waiting(self._optimizer, context):
            return self._optimizer.learning_rate

    def set_rate(self, value: Any, context: Context) -> None:
        with context_waiting(self._optimizer, context):
            self._optimizer.learning_rate = value

    def tables(self) -> list[Variable]:
        return list(self._optimizer.tables())

    def quiet_tables(self) -> list[Variable]:
        return list(self._optimizer.quiet_tables())

    def settle(self, frozen: frozenset[int] = frozenset()) -> None:
        with context_waiting(self._optimizer, Context(frozen=frozen)):
            self._optimizer.settle()
