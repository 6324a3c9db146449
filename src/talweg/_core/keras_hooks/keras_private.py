"""Keras's underscore attributes, each under a name that says what it is for."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from talweg.backend import Tensor, Variable

Class = TypeVar("Class", bound=type)

CHECKPOINT_CALLBACK_STATE = ("_batches_seen_since_last_saving", "_last_batch_seen")
SWAP_CALLBACK_STATE = ("_ema_weights_in_model",)


def call_counter(optimizer: Any) -> Variable:
    """Counts calls of `apply`, where `iterations` counts real updates."""
    return optimizer._iterations


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


class StoredRate:
    """The place in an optimizer where Keras keeps its rate.

    Args:
        accessor: The `learning_rate` property that knows of nothing else.
    """

    def __init__(self, optimizer: Any, accessor: Any) -> None:
        self.counter = call_counter(optimizer)
        self.source: Callable[[], Any] = partial(learning_rate_source, optimizer)
        self.value: Callable[[], Tensor] = partial(accessor.fget, optimizer)
        self.replace: Callable[[Any], None] = partial(accessor.fset, optimizer)


def built_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int | None:
    """The variable's place in `built_variables`, whichever replica's copy it is."""
    place: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return place


def accumulators(optimizer: Any) -> dict[int, Variable]:
    """By the `id` of their weights."""
    if not (optimizer.built and optimizer.gradient_accumulation_steps):
        return {}
    weights = map(id, optimizer._trainable_variables)
    return dict(zip(weights, optimizer._accumulated_gradients, strict=True))


def default_part(multi_optimizer: Any) -> Any:
    """The optimizer of the variables that no pattern matches, if there is such a one."""
    return getattr(multi_optimizer._optimizer_map, "default_optimizer", None)


def part_for(multi_optimizer: Any, variable: Variable) -> Any:
    """The optimizer that would update the variable, also before the build."""
    return multi_optimizer._optimizer_map(variable)


def part_place(multi_optimizer: Any, variable: Variable) -> int:
    """Which of `multi_optimizer.optimizers` updates the variable."""
    return int(multi_optimizer._var_to_optimizer_idx[multi_optimizer._var_key(variable)])


def ema_averages(optimizer: Any) -> list[Variable | None]:
    """The averages of `use_ema`, which `keras.callbacks.SwapEMAWeights` looks for too."""
    return list(getattr(optimizer, "_model_variables_moving_average", ()))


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


def layer_state(model: Any) -> list[Variable]:
    """What layers may write in a training call, such as moving means. Frozen weights are not."""
    layers = [each for each in all_layers(model) if each.trainable and not each.quantization_mode]
    return [variable for layer in layers for variable in layer._non_trainable_variables]


def child_layers(layer: Any) -> list[Any]:
    """Those directly within it. A functional model lists them from its input to its output."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def may_be_recomputed(layer: Any) -> bool:
    """Whether a `RematScope` may have the backward pass call it again."""
    scope = layer._remat_mode
    is_listed = scope and scope.mode == "list_of_layers" and layer.name in scope.layer_names
    return bool(is_listed or (scope and scope.mode in ("full", "larger_than")))


def takes_decay(optimizer: Any, variable: Variable) -> bool:
    """False for one that a Keras optimizer's `exclude_from_weight_decay` has spared."""
    return bool(optimizer._use_weight_decay(variable))


def origin(tensor: Any) -> tuple[Any, int, list[Any]]:
    """The operation that made a symbolic tensor, which of its outputs that is, and its inputs."""
    operation, call, place = tensor._keras_history
    return operation, place, list(operation._inbound_nodes[call].input_tensors)


def lookup_table(layer: Any) -> Any:
    """The TensorFlow table of a `StringLookup` or `IntegerLookup`. It is never changed."""
    return layer.lookup_table


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def build_as_fit_would(model: Any, batch: Any) -> None:
    """Then `fit` does not peek at its data. On TensorFlow it builds only under a strategy."""
    getattr(model, "_maybe_symbolic_build", model._symbolic_build)(data_batch=batch)


def begin_fit_at(model: Any, epoch: int | None) -> None:
    """From `on_train_begin`, overrule `initial_epoch`. It holds until it is set to None."""
    model._initial_epoch = epoch


def is_detached(optimizer: Any) -> bool:
    """Whether JAX's `fit` holds the state; it never hands it back if its first step fails."""
    return any(variable._value is None for variable in optimizer.variables)


def holds_value(variable: Variable) -> bool:
    """False while JAX's `fit` has the value, and once a compiled step has used it up."""
    value = variable._value
    return value is not None and not (hasattr(value, "is_deleted") and value.is_deleted())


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


def mode_of(metric: Any) -> str | None:
    """The `mode` that a metric declares: "max" if more of it is better, "min" if less is."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def decaying_by_itself(cls: Class) -> Class:
    """Where the class is listed before a Keras optimizer, `decay_weights` replaces its decay."""

    def apply_weight_decay(self: Any, variables: list[Variable]) -> None:
        self.decay_weights(variables)

    cls._apply_weight_decay = apply_weight_decay  # type: ignore[attr-defined]
    return cls


class SaveHook:
    """Listed before `ModelCheckpoint`, has it write its file within `while_saving()`."""

    while_saving: Callable[..., Any]

    def _save_model(self, *arguments: Any, **keywords: Any) -> None:
        with self.while_saving():
            super()._save_model(*arguments, **keywords)  # type: ignore[misc]
