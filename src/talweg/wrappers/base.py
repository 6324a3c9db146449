"""The base of every wrapper."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.keywords import argument_names, meant
from talweg._core.serialization import constructor_config, deserialized
from talweg.backend import Tensor, Variable
from talweg.engine.chain import clipping
from talweg.engine.chain.context import Context, Outcome, Pairs, SharedAverages
from talweg.engine.chain.foreign import KerasMultiOptimizer, checked_inner, stage_of
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.released_hooks import ReleasedWrapperHooks
from talweg.engine.facade.settings import setting_names
from talweg.engine.options import Options
from talweg.wrappers.nesting import find as find
from talweg.wrappers.nesting import unwrapped as unwrapped


def _set_clipping(inner: Stage, options: dict[str, float | None]) -> None:
    for name, limit in options.items():
        if name not in clipping.KINDS:
            raise TypeError(f"Pass `{name}` to the wrapped optimizer. Received: {name}={limit!r}")
        if limit is not None and any(map(inner._get_option, clipping.KINDS)):
            checks.reject(name, limit, "left out, as the wrapped optimizer already clips")
        if limit is not None:
            inner._set_option(name, checks.positive(name, limit))


def _forwarded(name: str) -> Any:
    def set_on_inner(self: "OptimizerWrapper", value: Any) -> None:
        if self._forwards:  # Keras's constructor would overwrite the inner value with None
            self._set_option(name, value)

    return property(lambda self: self._inner._get_option(name), set_on_inner)


class OptimizerWrapper(ReleasedWrapperHooks, RowAwareOptimizer):
    """Sits around any Keras optimizer, and forwards its rate, clock, loss scale and state.

    A subclass overrides `_step`, and passes the update on by `_pass_on`.
    """

    _inner: Stage
    _forwards = False
    loss_scale_factor = _forwarded("loss_scale_factor")
    weight_decay = _forwarded("weight_decay")
    clipnorm = _forwarded("clipnorm")
    clipvalue = _forwarded("clipvalue")
    global_clipnorm = _forwarded("global_clipnorm")

    def __init__(self, optimizer: Any, name: str | None = None, **clipping: float | None) -> None:
        """A clip option is set on the wrapped optimizer, which is where clipping happens."""
        inner = checked_inner(optimizer, type(self).__name__)
        stage = stage_of(inner)
        _set_clipping(stage, clipping)
        super().__init__(name=name, **self.keras_arguments(inner))
        self.inner_optimizer = inner
        # Past Keras's tracking, which would give checkpoints a second path to the optimizer.
        self.__dict__["_inner"] = stage
        self._forwards = True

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

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that `dir` leads it to, and this one stores the inner state.
        hidden = ("inner_optimizer", "optimizer", "_optimizer", "_inner")
        return [name for name in super().__dir__() if name not in hidden]

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self.inner_optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._forwards and name == "loss_scale_factor":
            self._set_option(name, value)  # TensorFlow would drop the None that a scaler sets
            return
        if self._forwards and name[0] != "_" and not hasattr(type(self), name):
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

    def _beneath(self) -> Sequence[Stage]:
        return [self._inner]

    def _set_option(self, name: str, value: Any) -> None:
        self._inner._set_option(name, value)

    @property
    def iterations(self) -> Tensor:
        if isinstance(self._inner, KerasMultiOptimizer) and self._calls_per_update() > 1:
            return self._update_count()  # Keras's counts micro-batches
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[Variable]:
        return [*self.inner_optimizer.variables, *keras_private.added_variables(self)]

    @property
    def weights(self) -> list[Variable]:
        return self.variables

    lr = learning_rate = RowAwareOptimizer.learning_rate

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        is_multi = isinstance(self._inner, KerasMultiOptimizer)
        for optimizer in self.inner_optimizer.optimizers if is_multi else [self.inner_optimizer]:
            optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def build_state(self, variables: list[Variable]) -> None:
        self._inner._build(variables, holder=self)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> Tensor:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        return self._pass_on(pairs, context)

    def _pass_on(
        self, pairs: Pairs, context: Context, averages: SharedAverages | None = None
    ) -> Outcome:
        """Averages from above are of the weights as this wrapper leaves them, and stop here."""
        self._settings.note_use()
        if averages is not context.averages:
            context = replace(context, averages=averages)
        return self._inner._step(pairs, self._own_context(context))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self._arguments(), **self._clipping_of_parts()}

    def _arguments(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=RowAwareOptimizer)

    def _clipping_of_parts(self) -> dict[str, Any]:
        """The config of Keras's `MultiOptimizer` has no room for it."""
        if not isinstance(self._inner, KerasMultiOptimizer):
            return {}
        limits = {kind: limit for kind in clipping.KINDS if (limit := getattr(self, kind))}
        return {"clipping_of_parts": limits} if limits else {}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        limits = config.pop("clipping_of_parts", {})
        wrapper = cls(**deserialized(config, custom_objects))
        _set_clipping(wrapper, limits)
        return wrapper
