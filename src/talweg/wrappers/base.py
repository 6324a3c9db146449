"""The base of every wrapper."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from talweg._core import checks
from talweg._core.keras_hooks import keras_private, patches
from talweg._core.keywords import argument_names, meant
from talweg._core.serialization import constructor_config, deserialized
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain import clipping
from talweg.engine.chain.context import NO_CONTEXT
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.held import Held, KerasParts, held
from talweg.engine.facade.holder import HoldingOptimizer, checked_inner
from talweg.engine.facade.settings import is_property, setting_names
from talweg.engine.gradients import Pairs
from talweg.engine.options import Options
from talweg.wrappers.nesting import find as find
from talweg.wrappers.nesting import innermost
from talweg.wrappers.nesting import unwrapped as unwrapped


def _set_clipping(inner: Held, options: dict[str, float | None]) -> None:
    for name, limit in options.items():
        if name not in clipping.KINDS:
            raise TypeError(f"Pass `{name}` to the wrapped optimizer. Received: {name}={limit!r}")
        if limit is not None and any(clipping.Limits.of(inner.optimizer)):
            checks.reject(name, limit, "left out, as the wrapped optimizer already clips")
        if limit is not None:
            inner.set_option(name, checks.positive(name, limit))


def _forwarded(name: str) -> Any:
    def set_on_inner(self: "OptimizerWrapper", value: Any) -> None:
        if self._forwards:  # Keras's constructor would overwrite the inner value with None
            self._set_option(name, value)

    return property(lambda self: getattr(self.inner_optimizer, name), set_on_inner)


class OptimizerWrapper(HoldingOptimizer):
    """Sits around any Keras optimizer, and forwards its rate, clock, loss scale and state.

    A subclass gives the stage that does its work in `_stage_around`.
    """

    _forwards = False
    loss_scale_factor = _forwarded("loss_scale_factor")
    weight_decay = _forwarded("weight_decay")
    clipnorm = _forwarded("clipnorm")
    clipvalue = _forwarded("clipvalue")
    global_clipnorm = _forwarded("global_clipnorm")

    def __init__(self, optimizer: Any, name: str | None = None, **clipping: float | None) -> None:
        """A clip option is set on the wrapped optimizer, which is where clipping happens."""
        inner = held(checked_inner(optimizer, type(self).__name__))
        _set_clipping(inner, clipping)
        super().__init__(name=name, **self.keras_arguments(inner.optimizer))
        self.inner_optimizer, self._held, self._forwards = inner.optimizer, inner, True
        self._stage = self._stage_around(inner.stage)

    def _stage_around(self, inner: Stage) -> Stage:
        return Stage(self._supplies(), inner)

    @classmethod
    def _suggestion_for(cls, name: str) -> str | None:
        own = [*argument_names(cls, stop_at=RowAwareOptimizer), *clipping.KINDS]
        inner = [*argument_names(RowAwareOptimizer), *Options.__annotations__]
        if name in (*own, *inner):
            return None
        of_inner = meant(name, inner)
        return meant(name, own) or (of_inner and f"{of_inner}, on the wrapped optimizer")

    def keras_arguments(self, inner: Any) -> dict[str, Any]:
        # Given a function, Keras creates no variable for a rate that would never be used.
        return {"learning_rate": lambda: inner.learning_rate}

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self.inner_optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._forwards and name == "loss_scale_factor":
            self._set_option(name, value)  # TensorFlow would drop the None that a scaler sets
            return
        if self._forwards and name[0] != "_" and not is_property(type(self), name):
            self._refuse_inner_setting(name, value)
        super().__setattr__(name, value)

    def _refuse_inner_setting(self, name: str, value: Any) -> None:
        """On the wrapper it would have no effect. A user's subclass may have any attribute."""
        if not type(self).__module__.startswith("talweg."):
            return
        is_own = name in setting_names(type(self)) - setting_names(RowAwareOptimizer)
        for inner in list(unwrapped(self))[1:]:
            if not is_own and name in setting_names(type(inner)):
                raise AttributeError(
                    f"`{name}` is a setting of the optimizer within {type(self).__name__}. Set it "
                    f"on `optimizer.inner_optimizer`. Received: {name}={value!r}"
                )

    def _set_option(self, name: str, value: Any) -> None:
        self._held.set_option(name, value)

    @property
    def iterations(self) -> Tensor:
        if isinstance(self._held, KerasParts) and self._stage.calls_per_update() > 1:
            return self._stage.update_count()  # Keras's counts micro-batches
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[Variable]:
        return [*self.inner_optimizer.variables, *keras_private.added_variables(self)]

    @property
    def weights(self) -> list[Variable]:
        return self.variables

    lr = learning_rate = RowAwareOptimizer.learning_rate

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        is_multi = isinstance(self._held, KerasParts)
        for optimizer in self.inner_optimizer.optimizers if is_multi else [self.inner_optimizer]:
            optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> Tensor:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    # Release 0.1 offered these; see `engine.facade.compat`.

    def apply_inner(self, pairs: Pairs) -> Tensor:
        before, context = self._stage.update_count(), self._stage.own_context(self._context())
        self._held.stage.step(self._stage.receive(pairs), context)
        return before

    def with_table_rows(self, pairs: Pairs) -> Pairs:
        return self._stage.receive(pairs)

    def rate_scope(self) -> AbstractContextManager[Any]:
        """A scope in which the wrapped optimizer, asked directly, reads the wrapper's clock."""
        rates, clock = self._stage.rates(), self._stage.own_context(NO_CONTEXT).clock
        if clock is None or len(rates) != 1 or rates[0].is_constant:
            return nullcontext()
        return patches.schedule_fixed_at(innermost(self)[0], native.placed(clock))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self._arguments(), **self._clipping_of_parts()}

    def _arguments(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=RowAwareOptimizer)

    def _clipping_of_parts(self) -> dict[str, Any]:
        """The config of Keras's `MultiOptimizer` has no room for it."""
        if not isinstance(self._held, KerasParts):
            return {}
        limits = {kind: limit for kind in clipping.KINDS if (limit := getattr(self, kind))}
        return {"clipping_of_parts": limits} if limits else {}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        limits = config.pop("clipping_of_parts", {})
        wrapper = cls(**deserialized(config, custom_objects))
        _set_clipping(held(wrapper), limits)
        return wrapper
