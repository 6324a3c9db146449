"""The one place that touches Keras's underscore attributes.

Each is named in `tests/core/test_private_hooks.py`, which fails if a Keras release moves one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from talweg.backend import Tensor, Variable


def call_counter(optimizer: Any) -> Variable:
    """Counts calls of `apply`, where `iterations` counts real updates."""
    return optimizer._iterations


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


@contextmanager
def schedule_replaced(optimizer: Any, schedule: Any) -> Iterator[None]:
    """Stand in for a schedule, past the public setter and whatever a subclass adds to that."""
    original = optimizer._learning_rate
    object.__setattr__(optimizer, "_learning_rate", schedule)
    try:
        yield
    finally:
        object.__setattr__(optimizer, "_learning_rate", original)


def built_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int | None:
    """The variable's place in `built_variables`, whichever replica's copy it is."""
    place: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return place


def accumulators(optimizer: Any) -> list[Variable]:
    return list(optimizer._accumulated_gradients)


def ema_averages(optimizer: Any) -> list[Variable]:
    """The averages of `use_ema`, which `keras.callbacks.SwapEMAWeights` looks for too."""
    return list(optimizer._model_variables_moving_average)


def layout(variable: Variable) -> Any:
    """How `keras.distribution` shards the variable, if at all."""
    return getattr(variable, "_layout", None)


def added_variables(optimizer: Any) -> list[Variable]:
    """The optimizer's own variables, without the two that Keras gives every optimizer."""
    given = (optimizer._iterations, optimizer._learning_rate)
    return [v for v in optimizer._variables if v is not given[0] and v is not given[1]]


def all_layers(model: Any) -> list[Any]:
    """Each layer once, also those inside plain layers, which have no public `layers`."""
    return list(model._flatten_layers())


def is_detached(optimizer: Any) -> bool:
    """Whether JAX's `fit` holds the state; it never hands it back if its first step fails."""
    return any(variable._value is None for variable in optimizer.variables)


def with_logits(function: Callable[[Tensor], Tensor], prediction: Tensor) -> Tensor:
    """Map a prediction, and the logits that Keras's cross-entropies look for on it."""
    result = function(prediction)
    logits = getattr(prediction, "_keras_logits", None)
    if logits is not None and result is not prediction:
        result._keras_logits = function(logits)
    return result


def function_arguments(loss_or_metric: Any) -> dict[str, Any]:
    """What a class that wraps a function passes on to it."""
    return dict(getattr(loss_or_metric, "_fn_kwargs", {}))


def copy_direction(source: Any, target: Any) -> None:
    """Whether more of a metric is better, which `mode="auto"` in Keras's callbacks reads."""
    if hasattr(source, "_direction"):
        target._direction = source._direction


class DecayHook:
    """Listed before a Keras optimizer, has `decay_weights` replace its weight decay."""

    decay_weights: Callable[..., None]

    def _apply_weight_decay(self, variables: list[Variable]) -> None:
        self.decay_weights(variables)


class SaveHook:
    """Listed before `ModelCheckpoint`, has it write its file within `while_saving()`."""

    while_saving: Callable[..., Any]

    def _save_model(self, *arguments: Any, **keywords: Any) -> None:
        with self.while_saving():
            super()._save_model(*arguments, **keywords)  # type: ignore[misc]
