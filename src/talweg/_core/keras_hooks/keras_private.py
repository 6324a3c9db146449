"""The one place that touches Keras's underscore attributes.

Each is named in `tests/core/test_private_hooks.py`, which fails if a Keras release moves one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from talweg._core.strategies import strategy_scope
from talweg.backend import Tensor, Variable

CHECKPOINT_CALLBACK_STATE = ("_batches_seen_since_last_saving", "_last_batch_seen")
SWAP_CALLBACK_STATE = ("_ema_weights_in_model",)


def call_counter(optimizer: Any) -> Variable:
    """Counts calls of `apply`, where `iterations` counts real updates."""
    return optimizer._iterations


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


@contextmanager
def twin(optimizer: Any, rate: Tensor | None, replaced: dict[str, Any]) -> Iterator[Any]:
    """A second object with the optimizer's very variables, but another rate or other attributes.

    The optimizer itself stays as it is for whoever else reads it, such as a thread that saves it.
    What the twin's own methods set, such as a count kept in Python, is set on it afterwards.
    """
    if rate is not None:
        replaced = replaced | {"_learning_rate": lambda: rate}
    other = object.__new__(type(optimizer))
    given = vars(optimizer) | replaced
    vars(other).update(given)
    yield other
    for name, value in vars(other).items():
        if name not in replaced and (name not in given or given[name] is not value):
            vars(optimizer)[name] = value


def preparing_variables(optimizer: Any, prepare: Callable[[Variable], None]) -> Any:
    """A `twin` that hands each variable that it adds to `prepare`, before that is tracked."""

    def track(variable: Variable) -> None:
        prepare(variable)
        optimizer._track_variable(variable)

    return twin(optimizer, None, {"_track_variable": track})


@contextmanager
def schedule_fixed_at(optimizer: Any, step: Tensor) -> Iterator[None]:
    """Only for the released hook `rate_scope`."""
    original = optimizer._learning_rate
    vars(optimizer)["_learning_rate"] = lambda: original(step)
    try:
        yield
    finally:
        vars(optimizer)["_learning_rate"] = original


def built_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int | None:
    """The variable's place in `built_variables`, whichever replica's copy it is."""
    place: int | None = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    return place


def accumulators(optimizer: Any) -> dict[int, Variable]:
    """By the `id` of their weights."""
    sums = getattr(optimizer, "_accumulated_gradients", ())
    return dict(zip(map(id, optimizer._trainable_variables), sums, strict=False))


def default_part(multi_optimizer: Any) -> Any:
    """The optimizer of the variables that no pattern matches, if there is such a one."""
    return getattr(multi_optimizer._optimizer_map, "default_optimizer", None)


def part_for(multi_optimizer: Any, variable: Variable) -> Any:
    """The optimizer that would update the variable, also before the build."""
    return multi_optimizer._optimizer_map(variable)


def part_place(multi_optimizer: Any, variable: Variable) -> int:
    """Which of `multi_optimizer.optimizers` updates the variable."""
    return int(multi_optimizer._var_to_optimizer_idx[multi_optimizer._var_key(variable)])


def ema_averages(optimizer: Any) -> list[Variable]:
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


def child_layers(layer: Any) -> list[Any]:
    """Those directly within it. A functional model lists them from its input to its output."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def takes_decay(optimizer: Any, variable: Variable) -> bool:
    """False for one that a Keras optimizer's `exclude_from_weight_decay` has spared."""
    return bool(optimizer._use_weight_decay(variable))


def origin(tensor: Any) -> tuple[Any, int, list[Any]]:
    """The operation that made a symbolic tensor, which of its outputs that is, and its inputs."""
    operation, call, place = tensor._keras_history
    return operation, place, list(operation._inbound_nodes[call].input_tensors)


def divert_store(store: Any, **methods: Callable[..., Any]) -> None:
    """Replace methods of the object that Keras makes to write or read one weights file."""
    if not callable(getattr(store, "make", None)):
        raise NotImplementedError(
            f"talweg's checkpoints do not know this version of Keras, which saves to {type(store)}."
        )
    vars(store).update(methods)


def build_from_batch(model: Any, batch: Any) -> None:
    """Create the variables of the model, its loss and its metrics, without a step."""
    with strategy_scope(model):
        model._symbolic_build(data_batch=batch)


def build_as_fit_would(model: Any, batch: Any) -> None:
    """Then `fit` does not peek at its data. On TensorFlow it builds only under a strategy."""
    getattr(model, "_maybe_symbolic_build", model._symbolic_build)(data_batch=batch)


def set_epoch_logs(model: Any, given: Any, own: Any, more: Callable[[], dict[str, Any]]) -> None:
    """If the epoch's last step gives the logs `given`, make its logs from `own` and `more()`."""

    def epoch_logs(logs: Any) -> Any:
        plain = partial(type(model)._get_metrics_result_or_logs, model)
        return {**plain(own), **more()} if logs is given else plain(logs)

    vars(model)["_get_metrics_result_or_logs"] = epoch_logs


def unset_epoch_logs(model: Any) -> None:
    vars(model).pop("_get_metrics_result_or_logs", None)


def batches_in_data(fit_locals: dict[str, Any]) -> int | None:
    """The batches in one pass over the data of a running `fit`, if that is known."""
    iterator = fit_locals.get("epoch_iterator")  # a model's own `fit` may have none
    return None if iterator is None else iterator.data_adapter.num_batches


def is_detached(optimizer: Any) -> bool:
    """Whether JAX's `fit` holds the state; it never hands it back if its first step fails."""
    return any(variable._value is None for variable in optimizer.variables)


def hand_state_back(fit_locals: dict[str, Any]) -> None:
    """Have JAX's `fit` return the values to the variables, although its first step will fail."""
    model, state = fit_locals["self"], fit_locals.get("state")
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    # With `use_ema`, Keras would go on to overwrite the weights with averages that are still 0.
    if state is not None and not optimizer.use_ema:
        kinds = ("trainable", "non_trainable", "optimizer", "metrics")
        model._jax_state = {f"{kind}_variables": x for kind, x in zip(kinds, state, strict=True)}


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
