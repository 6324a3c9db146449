"""Making one more update of the batches that are still accumulated when a run ends."""

from collections.abc import Iterator
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.variables import is_overwritten, plain_number, working_dtype
from talweg.backend import Variable
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.gradients import Rows
from talweg.wrappers.nesting import parts_of, unwrapped

_IS_LISTED = "applies_pending"


class ApplyPending(keras.callbacks.Callback):
    """Ends a run with an update of the batches that are left over from gradient accumulation.

    With `gradient_accumulation_steps=8`, a `fit` of 21 batches makes two updates, and five batches
    never count. With this callback, the mean of those five makes a third update, straight after the
    last batch. So the last validation and checkpoint have it, and `RunLength` counts it. Batches
    that are left over from an earlier epoch go into the next epoch's first update, as always.

    The callback takes no arguments. If the data has no known length, pass `steps_per_epoch`.

    Example:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([layer])
        >>> model.compile(talweg.optimizers.SGD(0.25, gradient_accumulation_steps=8), "mse")
        >>> x, callbacks = np.ones((6, 1)), [talweg.callbacks.ApplyPending()]
        >>> history = model.fit(x, x, batch_size=1, callbacks=callbacks, verbose=0)
        >>> layer.kernel.numpy().tolist()
        [[0.5]]
    """

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        params[_IS_LISTED] = True  # all callbacks of a `fit` share the dictionary

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.params.get("steps"):
            raise ValueError(
                "ApplyPending cannot tell the last batch, as the data has no known length. Pass "
                "`fit` `steps_per_epoch`."
            )
        for optimizer in optimizers_of(self.model).values():
            steps = {each.gradient_accumulation_steps for each in _accumulating(optimizer)}
            if len(steps) > 1:
                raise ValueError(
                    "ApplyPending needs all parts to accumulate the same number of batches. "
                    f"Received: gradient_accumulation_steps={sorted(steps)}"
                )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        apply_pending_if_due(self, self._epoch, batch)


def applies_pending(callback: Any) -> bool:
    """Whether an `ApplyPending` is listed beside it."""
    return bool(callback.params.get(_IS_LISTED))


def apply_pending_if_due(callback: Any, epoch: int, batch: int) -> None:
    """A callback that must come after `ApplyPending` calls this, wherever it is listed."""
    params = callback.params
    if applies_pending(callback) and epoch + 1 == params["epochs"] and batch + 1 >= params["steps"]:
        for optimizer in optimizers_of(callback.model).values():
            _finish_update(optimizer)


def _finish_update(optimizer: Any) -> None:
    """The missing batches come as zeros, so that every wrapper sees an ordinary update."""
    waiting = list(_accumulating(optimizer))
    if not (missing := max(map(_missing_batches, waiting), default=0)):
        return
    for each in waiting:
        steps, sums = each.gradient_accumulation_steps, keras_private.accumulators(each)
        for weight in keras_private.built_variables(each):
            if not is_overwritten(weight):  # whose accumulator holds a maximum
                total = sums[id(weight)]
                total.assign(total * (steps / (steps - missing)))
    # Keras's own loss scaler would make rows dense, and has nothing to unscale in zeros.
    entry = next(filter(_is_ours, unwrapped(optimizer)), optimizer)
    tables = set(map(id, entry.tables())) if _is_ours(entry) else set()
    weights = [weight for weight in keras_private.built_variables(entry) if weight.trainable]
    for _ in range(missing):
        entry.apply([_zeros_for(weight, id(weight) in tables) for weight in weights], weights)


def _accumulating(optimizer: Any) -> Iterator[Any]:
    for each in unwrapped(optimizer):
        if vars(each).get("gradient_accumulation_steps"):
            yield each
            return
        for part in parts_of(each):
            yield from _accumulating(part)


def _missing_batches(optimizer: Any) -> int:
    calls = int(plain_number(keras_private.call_counter(optimizer)))
    return int(-calls % optimizer.gradient_accumulation_steps)


def _is_ours(optimizer: Any) -> bool:
    return isinstance(optimizer, RowAwareOptimizer)


def _zeros_for(weight: Variable, is_table: bool) -> Any:
    if is_table:
        return Rows([0], keras.ops.zeros((1, *weight.shape[1:]), working_dtype(weight)))
    return keras.ops.zeros(weight.shape, weight.dtype)
