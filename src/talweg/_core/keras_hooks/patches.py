"""Replacing an attribute of one live object of Keras's. No class of Keras's is changed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras

from talweg._core.keras_hooks.callers import RunningFit, caller
from talweg._core.keras_hooks.twins import acting_twin
from talweg.backend import Tensor, Variable, native


@contextmanager
def _replacing(target: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def schedule_fixed_at(optimizer: Any, step: Tensor) -> AbstractContextManager[None]:
    """Only for the released hook `rate_scope`."""
    return _replacing(optimizer, "_learning_rate", partial(optimizer._learning_rate, step))


def twin_at_rate(
    optimizer: Any, rate: Tensor | None, replaced: dict[str, Any]
) -> AbstractContextManager[Any]:
    """An `acting_twin`. Without a `rate` it has the optimizer's own."""
    own_rate = {} if rate is None else {"_learning_rate": lambda: rate}
    return acting_twin(optimizer, replaced | own_rate)


def adding_variables_of(cls: type, optimizer: Any) -> AbstractContextManager[Any]:
    """An `acting_twin` whose new variables get this class before a checkpoint can fill them."""

    def track(variable: Variable) -> None:
        variable.__class__ = cls
        optimizer._track_variable(variable)

    return acting_twin(optimizer, {"_track_variable": track})


def noting_outside_reads(
    scope: Any, note: Callable[[Variable], None]
) -> AbstractContextManager[None]:
    """Call `note` for each variable that is read and has no value in this stateless scope."""
    get_current_value = scope.get_current_value

    def read(variable: Variable) -> Tensor | None:
        if (value := get_current_value(variable)) is None:
            note(variable)
        return value

    return _replacing(scope, "get_current_value", read)


def checking_writes(scope: Any, check: Callable[[Variable], None]) -> AbstractContextManager[None]:
    """Call `check` before a variable is assigned in this stateless scope."""
    add_update = scope.add_update

    def write(update: tuple[Variable, Tensor]) -> None:
        check(update[0])
        add_update(update)

    return _replacing(scope, "add_update", write)


def replicating_batches(
    distribution: Any, is_whole: Callable[[], bool]
) -> AbstractContextManager[None]:
    """While `is_whole()`, what each process feeds is taken for the global batch."""
    usual = distribution.get_data_layout

    def get_data_layout(shape: Any) -> Any:
        replicated = keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)
        return replicated if is_whole() else usual(shape)

    return _replacing(distribution, "get_data_layout", get_data_layout)


def divert_store(store: Any, **methods: Callable[..., Any]) -> None:
    """Replace methods of the object that Keras makes to write or read one weights file."""
    if not callable(getattr(store, "make", None)):
        raise NotImplementedError(
            f"talweg's checkpoints do not know this version of Keras, which saves to {type(store)}."
        )
    vars(store).update(methods)


def noting_store(layer: Any, note: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Show `note` the store that Keras gives the layer for its own variables."""
    save = layer.save_own_variables

    def save_own_variables(store: Any) -> None:
        note(store)
        save(store)

    return _replacing(layer, "save_own_variables", save_own_variables)


def reusing_assets(layer: Any, files: dict[str, bytes]) -> AbstractContextManager[None]:
    """The layer saves these files as its assets. If there are none yet, they become its own."""
    save = layer.save_assets

    def save_assets(folder: str) -> None:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        if not files:
            save(folder)
            files.update({path.name: path.read_bytes() for path in Path(folder).iterdir()})

    return _replacing(layer, "save_assets", save_assets)


def taking_assignments(
    variable: Variable, take: Callable[[Any], bool]
) -> AbstractContextManager[None]:
    """Offer each value that is assigned to `take` first, which says whether it has seen to it."""
    assign = variable.assign
    return _replacing(variable, "assign", lambda x: variable.value if take(x) else assign(x))


def set_epoch_logs(model: Any, given: Any, own: Any, more: Callable[[], dict[str, Any]]) -> None:
    """If the epoch's last step gives the logs `given`, make its logs from `own` and `more()`."""

    def epoch_logs(logs: Any) -> Any:
        plain = partial(type(model)._get_metrics_result_or_logs, model)
        return {**plain(own), **more()} if logs is given else plain(logs)

    vars(model)["_get_metrics_result_or_logs"] = epoch_logs


def unset_epoch_logs(model: Any) -> None:
    vars(model).pop("_get_metrics_result_or_logs", None)


def hand_state_back(fit: RunningFit) -> None:
    """Have JAX's `fit` return the values to the variables, although its first step will fail."""
    model, state = fit.model, fit.jax_state
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    # With `use_ema`, Keras would go on to overwrite the weights with averages that are still 0.
    if state is not None and not optimizer.use_ema:
        kinds = ("trainable", "non_trainable", "optimizer", "metrics")
        model._jax_state = {f"{kind}_variables": x for kind, x in zip(kinds, state, strict=True)}


def see_loss_of_multi_optimizer(tables: Callable[[], list[Variable]]) -> None:
    """If Keras's `MultiOptimizer` is building the caller, have it announce each loss.

    On torch, a gradient is sparse only if its optimizer has seen the loss. `MultiOptimizer` keeps
    the loss to itself, and does not tell its parts that they have a holder.
    """
    if keras.backend.backend() != "torch" or not hasattr(keras.optimizers, "MultiOptimizer"):
        return
    if (holder := caller(keras.optimizers.MultiOptimizer, "build")) is None:
        return
    original = holder.scale_loss

    def scale_loss(loss: Tensor) -> Tensor:
        native.expect_rows(tables(), loss)
        return original(loss)

    vars(holder)["scale_loss"] = scale_loss


def with_read_value(value: Any, read: Callable[[Variable], Tensor]) -> Any:
    """A variable gets TensorFlow's `read_value`, which those of Keras 3 lack."""
    if isinstance(value, keras.Variable) and not hasattr(value, "read_value"):
        value.read_value = partial(read, value)
    return value
