"""The hooks of release 0.1, which programs may still call and override.

Then, an update re-entered `apply` at every wrapper and carried no context. The old signatures
have no room for one, so while such a hook runs, its context waits in a context variable. This is
the only place where an update's state is not passed as a value, and talweg's own classes never
come here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any, cast

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import Function
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.stage import Stage

_HOOKS = (
    *("apply", "apply_pairs", "quiet_tables", "settle", "rate_scope"),
    *("learning_rate", "set_learning_rate"),
)
_waiting: ContextVar[Mapping[int, Context]] = ContextVar("contexts", default=MappingProxyType({}))
_NO_CONTEXT = Context()


def waiting_context(optimizer: Any) -> Context:
    return _waiting.get().get(id(optimizer), _NO_CONTEXT)


@contextmanager
def context_waiting(optimizer: Any, context: Context) -> Iterator[None]:
    token = _waiting.set({**_waiting.get(), id(optimizer): replace(context, averages=None)})
    try:
        yield
    finally:
        _waiting.reset(token)


def per_class(function: Function) -> Function:
    """`functools.cache`, whose own type takes no class as an argument."""
    return cast(Function, cache(function))


@per_class
def overrides(cls: type, *hooks: str) -> bool:
    """Whether a class from outside talweg has the last word on any of these."""
    owners = [next((base for base in cls.__mro__ if hook in vars(base)), None) for hook in hooks]
    return any(owner and not owner.__module__.startswith("talweg.") for owner in owners)


def through(optimizer: Any, context: Context, hook: Callable[[], None]) -> Outcome:
    """Take a step by a hook that knows neither of a context nor of an outcome."""
    before = optimizer._update_count()
    with context_waiting(optimizer, context):
        hook()
    return Outcome(optimizer._update_count() != before)


def own_stage(optimizer: Any, is_entered: bool = False) -> Stage:
    """One of our optimizers as a stage. `is_entered` says that its `apply` is already running."""
    if overrides(type(optimizer), *_HOOKS):
        return cast(Stage, _Overridden(optimizer, is_entered))
    return cast(Stage, optimizer)


class _Overridden:
    """A stage that goes through the public hooks of a user's subclass."""

    def __init__(self, optimizer: Any, is_entered: bool) -> None:
        self._optimizer = optimizer
        self._enters = not is_entered and overrides(type(optimizer), "apply")
        self._takes_raw_gradients = self._enters or overrides(type(optimizer), "apply_pairs")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def _receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        return pairs if self._takes_raw_gradients else self._optimizer._receive(pairs)

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        optimizer = self._optimizer
        if self._enters:
            gradients, variables = map(list, zip(*pairs, strict=True))
            return through(optimizer, context, lambda: optimizer.apply(gradients, variables))
        has_scope = overrides(type(optimizer), "rate_scope")
        with optimizer.rate_scope() if has_scope else nullcontext():
            return through(optimizer, context, lambda: optimizer.apply_pairs(pairs))

    def _get_rate(self, context: Context) -> Tensor:
        with context_waiting(self._optimizer, context):
            return self._optimizer.learning_rate

    def _set_rate(self, value: Any, context: Context) -> None:
        with context_waiting(self._optimizer, context):
            self._optimizer.learning_rate = value

    def _tables_moved_by_rows(self) -> list[Variable]:
        return list(self._optimizer.quiet_tables())

    def _catch_up(self, frozen: frozenset[int] = frozenset()) -> None:
        with context_waiting(self._optimizer, Context(frozen=frozen)):
            self._optimizer.settle()


class ReleasedHooks(Stage):
    """Each is a thin shim over the private call that has taken its place."""

    _run_if: Callable[..., None]
    _position: Callable[[Variable], int]

    def apply_pairs(self, pairs: Pairs) -> None:
        self._step(self._receive(pairs), waiting_context(self))

    def quiet_tables(self) -> list[Variable]:
        return self._tables_moved_by_rows()

    def settle(self) -> None:
        self._catch_up(waiting_context(self).frozen)

    def start(self) -> None:
        self._start()

    def position(self, variable: Variable) -> int:
        return self._position(variable)

    def run_if(self, condition: Tensor, action: Callable[[], None]) -> None:
        self._run_if(condition, action, waiting_context(self))


class ReleasedWrapperHooks(Stage):
    """Those that only wrappers had."""

    def apply_inner(self, pairs: Pairs) -> Tensor:
        before = self._update_count()
        self._beneath()[0]._step(self._receive(pairs), self._own_context(waiting_context(self)))
        return before

    def with_table_rows(self, pairs: Pairs) -> Pairs:
        return self._receive(pairs)

    def rate_scope(self) -> AbstractContextManager[Any]:
        """A scope in which the wrapped optimizer, asked directly, reads the wrapper's clock.

        A foreign optimizer takes no context, so this has to swap its schedule.
        """
        rates: Sequence[Any] = self._rates()
        clock = self._own_context(_NO_CONTEXT).clock
        if clock is None or len(rates) != 1 or rates[0].is_constant:
            return nullcontext()
        return keras_private.schedule_fixed_at(rates[0].optimizer, native.placed(clock))
