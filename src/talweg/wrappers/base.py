"""The base of every wrapper."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import keras

from talweg._core import checks, keras_private
from talweg._core.serialization import constructor_config, deserialized
from talweg.backend import Tensor, Variable, native
from talweg.engine.base import Pairs, RowAwareOptimizer
from talweg.engine.gradients import Rows, standardize
from talweg.engine.options import LearningRate
from talweg.engine.rate_scale import RateScale, ScheduleView, schedule_of
from talweg.engine.storage import NamedState

Found = TypeVar("Found")


def unwrapped(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those beneath it, outermost first, through Keras's loss scaler too."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "inner_optimizer", None)


def find(optimizer: Any, cls: type[Found]) -> Found | None:
    return next((layer for layer in unwrapped(optimizer) if isinstance(layer, cls)), None)


def checked_inner(optimizer: Any, wrapper_name: str) -> Any:
    inner = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise TypeError(
            f"{wrapper_name} wraps a Keras optimizer: an instance or a name. "
            f"Received: optimizer={optimizer!r}"
        )
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            f"{wrapper_name} cannot wrap a LossScaleOptimizer, since `mixed_float16` would add a "
            "second one. Loss scaling goes outermost, and once: "
            f"`LossScaleOptimizer({wrapper_name.replace('LossScaleOptimizer', '')}(optimizer))`."
        )
    return inner


def _set_clipping(inner: Any, options: dict[str, float | None]) -> None:
    kinds = ("clipnorm", "clipvalue", "global_clipnorm")
    for name, limit in options.items():
        if name not in kinds:
            raise TypeError(f"Pass `{name}` to the wrapped optimizer. Received: {name}={limit!r}")
        if limit is not None and any(getattr(inner, kind) for kind in kinds):
            checks.reject(name, limit, "left out, as the wrapped optimizer already clips")
        if limit is not None:
            setattr(inner, name, checks.positive(name, limit))


def apply_to(optimizer: Any, pairs: Pairs) -> None:
    """From within `apply_pairs`, pass gradients on to one of our optimizers or to any other."""
    variables = [variable for _, variable in pairs]
    if isinstance(optimizer, RowAwareOptimizer):
        optimizer.apply([gradient for gradient, _ in pairs], variables)
    else:
        native.in_replicas(
            lambda gradients: optimizer.apply(gradients, variables),
            [standardize(g, v, False) if isinstance(g, Rows) else g for g, v in pairs],
        )


def _forwarded(name: str) -> Any:
    def set_on_inner(self: "OptimizerWrapper", value: Any) -> None:
        if self._forwards:  # Keras's constructor would overwrite the inner value with None
            setattr(self.inner_optimizer, name, value)

    return property(lambda self: getattr(self.inner_optimizer, name), set_on_inner)


class OptimizerWrapper(RowAwareOptimizer):
    """Sits around any Keras optimizer, and forwards its rate, clock, loss scale and state.

    A subclass overrides `apply_pairs`, and calls `apply_inner` from it.
    """

    _forwards = False
    loss_scale_factor = _forwarded("loss_scale_factor")
    weight_decay = _forwarded("weight_decay")
    clipnorm = _forwarded("clipnorm")
    clipvalue = _forwarded("clipvalue")
    global_clipnorm = _forwarded("global_clipnorm")

    def __init__(self, optimizer: Any, name: str | None = None, **clipping: float | None) -> None:
        """A clip option is set on the wrapped optimizer, which is where clipping happens."""
        inner = checked_inner(optimizer, type(self).__name__)
        _set_clipping(inner, clipping)
        super().__init__(name=name, **self.keras_arguments(inner))
        self.inner_optimizer = inner
        self._forwards = True
        self._wraps_ours = isinstance(inner, RowAwareOptimizer)
        self._rate_scale = RateScale()

    def keras_arguments(self, inner: Any) -> dict[str, Any]:
        # Given a function, Keras creates no variable for a rate that would never be used.
        return {"learning_rate": lambda: inner.learning_rate}

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that `dir` leads it to, and this one stores the inner state.
        hidden = ("inner_optimizer", "optimizer", "_optimizer")
        return [name for name in super().__dir__() if name not in hidden]

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self.inner_optimizer

    @property
    def iterations(self) -> Tensor:
        return self.inner_optimizer.iterations

    def _update_count(self) -> Tensor:
        if self._wraps_ours:
            return self.inner_optimizer._update_count()
        return native.copy(native.tensor(self.inner_optimizer.iterations))

    @property
    def variables(self) -> list[Variable]:
        return [*self.inner_optimizer.variables, *keras_private.added_variables(self)]

    @property
    def weights(self) -> list[Variable]:
        return self.variables

    @property
    def learning_rate(self) -> Tensor:
        with self.rate_scope():
            return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        self.set_learning_rate(value)

    lr = learning_rate

    def set_learning_rate(self, value: LearningRate) -> None:
        """Under a schedule, a number scales the schedule so that it gives that rate now."""
        if not self._rate_scale.set(value, lambda: self.inner_optimizer.learning_rate):
            self.inner_optimizer.learning_rate = value

    def rate_scope(self) -> AbstractContextManager[Any]:
        """The scope in which the inner optimizer reads its rate."""
        schedule = schedule_of(self.inner_optimizer)
        if self._rate_scale.variable is None or schedule is None:
            return nullcontext()
        view = ScheduleView(lambda step: self._rate_scale.times(schedule(step)))
        return keras_private.schedule_replaced(self.inner_optimizer, view)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def end_fit(self, variables: list[Variable]) -> None:
        self.inner_optimizer.finalize_variable_values(variables)

    def tables(self) -> list[Variable]:
        return list(self.inner_optimizer.tables()) if self._wraps_ours else []

    def quiet_tables(self) -> list[Variable]:
        return list(self.inner_optimizer.quiet_tables()) if self._wraps_ours else []

    def settle(self) -> None:
        if self._wraps_ours:
            self.inner_optimizer.settle()

    def named_state(self) -> NamedState:
        return dict(self.inner_optimizer.named_state()) if self._wraps_ours else {}

    def load_named_state(self, state: NamedState) -> None:
        if self._wraps_ours:
            self.inner_optimizer.load_named_state(state)

    def build_state(self, variables: list[Variable]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        if not self._wraps_ours and schedule_of(self.inner_optimizer) is not None:
            self._rate_scale.build(self)

    def start_state(self) -> None:
        if self._wraps_ours:
            self.inner_optimizer.start()

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> Tensor:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def with_table_rows(self, pairs: Pairs) -> Pairs:
        """Give the gradients of tables as `TouchedRows` where possible, and leave the rest."""
        if not (tables := {id(table) for table in self.tables()}):
            return pairs
        return [(standardize(g, v, True) if id(v) in tables else g, v) for g, v in pairs]

    def apply_inner(self, pairs: Pairs) -> Tensor:
        """Call the inner optimizer, and return its number of real updates before the call."""
        before = self._update_count()
        with self.rate_scope():
            apply_to(self.inner_optimizer, pairs)
        return before

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **constructor_config(self, stop_at=RowAwareOptimizer)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))
