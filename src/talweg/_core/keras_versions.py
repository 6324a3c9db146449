"""The one place for what differs between the versions of Keras that talweg supports."""

from collections.abc import Mapping
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.callers import running_fits
from talweg.backend import Tensor, Variable, native

VERSION = tuple(int(part) for part in keras.version().split(".")[:2])


def missing_optimizers() -> dict[str, str]:
    """The classes that this Keras does not have yet, each with the version that it needs."""
    first_in = {"ScheduleFreeAdamW": "3.14", "MultiOptimizer": "3.15"}
    return {name: since for name, since in first_in.items() if not hasattr(keras.optimizers, name)}


def is_multi_optimizer(optimizer: Any) -> bool:
    """Whether it is Keras's `MultiOptimizer`, with the `apply` that Keras gave it."""
    cls = getattr(keras.optimizers, "MultiOptimizer", None)
    return cls is not None and isinstance(optimizer, cls) and type(optimizer).apply is cls.apply


def sync_state(model: Any) -> None:
    """Bring the values back to the variables: within an epoch, JAX's `fit` keeps them to itself."""
    if keras.backend.backend() != "jax":
        return
    if VERSION >= (3, 16):
        model.state_sync()
    else:
        model.jax_state_sync()


def take_back_from_fit(variable: Variable) -> None:
    """See to it that the variable can be read and assigned, also between two of JAX's steps.

    A callback that holds an optimizer may never touch `self.model`, which would do this. An
    optimizer does not know its model, so that is looked for among the callers.
    """
    if keras.backend.backend() != "jax" or keras_private.holds_value(variable):
        return
    for fit in running_fits():
        sync_state(fit.model)
        if keras_private.holds_value(variable):
            return
    raise RuntimeError(
        f"JAX's `fit` has the value of {variable.path!r}. In a callback, reach the optimizer as "
        "`self.model.optimizer`."
    )


def arguments_of(loss_or_metric: Any) -> Mapping[str, Any]:
    """Before 3.16, a config may lack some, such as the `axis` of `CosineSimilarity`."""
    return {**keras_private.function_arguments(loss_or_metric), **loss_or_metric.get_config()}


def update_metric(metric: Any, labels: Tensor, predictions: Tensor, weights: Tensor) -> None:
    """`update_state`, with a weight for each sample or for each entry; 0 leaves it out."""
    is_by_entry = len(weights.shape) == 2
    if VERSION < (3, 16) and is_by_entry and _is_plain_f_score(metric):
        _update_f_score(metric, labels, predictions, weights)
    elif VERSION < (3, 16) and is_by_entry and type(metric) is keras.metrics.R2Score:
        _update_r2_score(metric, labels, predictions, weights)
    else:
        metric.update_state(labels, predictions, sample_weight=weights)


def _is_plain_f_score(metric: Any) -> bool:
    return type(metric) in (keras.metrics.F1Score, keras.metrics.FBetaScore)


def _update_f_score(metric: Any, labels: Tensor, predictions: Tensor, weights: Tensor) -> None:
    """Keras takes only a weight for each sample."""
    # This creates the metric's variables, and adds nothing to them.
    metric.update_state(labels, predictions, sample_weight=native.zeros_like(weights[:, 0]))
    chosen = native.cast_like(predictions > metric.threshold, labels)
    weights = native.cast_like(weights, labels)
    for variable, counted in [
        (metric.true_positives, chosen * labels),
        (metric.false_positives, chosen * (1 - labels)),
        (metric.false_negatives, (1 - chosen) * labels),
        (metric.intermediate_weights, labels),
    ]:
        added = native.total(counted * weights, None if metric.average == "micro" else [0])
        variable.assign_add(native.tensor(added, variable.dtype))


def _update_r2_score(metric: Any, labels: Tensor, predictions: Tensor, weights: Tensor) -> None:
    """Keras adjusts R2 by the number of entries, where it should count the labelled samples."""
    earlier = native.copy(native.read(metric.num_samples))
    metric.update_state(labels, predictions, sample_weight=weights)
    labelled = native.total(native.cast_like(native.nonzero_rows(weights), earlier))
    native.write(metric.num_samples, earlier + labelled)
