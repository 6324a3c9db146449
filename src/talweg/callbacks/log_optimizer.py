"""Putting what `Monitored` records into the logs of `fit`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from talweg._core.building import build_optimizer
from talweg._core.keras_hooks import patches, train_function
from talweg._core.notices import Notices
from talweg.callbacks.readings import Gauges, Reading


class LogOptimizer(keras.callbacks.Callback):
    """Adds the learning rate, the gradient norm and more to the batch and epoch logs of `fit`.

    The model must be compiled with an optimizer that is wrapped in `talweg.optimizers.Monitored`.
    The callback takes no arguments.

    All other callbacks see the new entries, wherever this one stands in the list. So the progress
    bar, `History`, `CSVLogger` and `TensorBoard` show them.

    | Entry | Holds |
    |---|---|
    | `learning_rate` | The rate of the latest update |
    | `gradient_norm` | The norm before clipping; for an epoch, the mean over its finite updates |
    | `loss_scale` | With loss scaling, the scale that the next step will use |
    | `skipped_steps` | With a loss scaler or `SkipNonFinite`, the steps skipped so far |
    | `touched_rows` | With lazy tables, the distinct rows that the latest batch touched |

    Example:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([layer])
        >>> model.compile(talweg.optimizers.Monitored(keras.optimizers.SGD(0.25)), "mse")
        >>> log = talweg.callbacks.LogOptimizer()
        >>> history = model.fit(np.ones((4, 1)), np.ones(4), epochs=2, callbacks=[log], verbose=0)
        >>> history.history["gradient_norm"]
        [2.0, 1.0]
    """

    def __init__(self) -> None:
        super().__init__()
        self._latest: Reading | None = None
        self._hidden_skips = 0
        self._notices = Notices()
        self._optimizer: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained = self.model  # on JAX, each read of `model` fetches the whole state
        self._forget_latest()
        if self._trained.optimizer is not self._optimizer:
            self._optimizer, self._hidden_skips = self._trained.optimizer, 0
        self._gauges = Gauges(self._optimizer)

    def get_state(self) -> int:
        """The steps that Keras's loss scaler has skipped. All else is in the optimizer."""
        return self._latest.hidden_skips() if self._latest else self._hidden_skips

    def set_state(self, state: int) -> None:
        self._latest, self._hidden_skips = None, state

    def _forget_latest(self) -> None:
        self.set_state(self.get_state())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        build_optimizer(self._trained)  # or loaded state would come after the restart
        self._gauges.monitored._restart_mean()
        self._forget_latest()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Only the logs that the step itself returns reach the callbacks ahead of this one.
        train_function.around_next_step(self._trained, self._logged_step)

    def _logged_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        model, is_stateless = self._trained, keras.backend.backend() == "jax"
        before = self._latest or self._gauges.start(
            arguments[0][2] if is_stateless else None, self._hidden_skips
        )
        result = step(*arguments)
        logs, state = result if is_stateless else (result, None)
        self._latest = reading = self._gauges.read(
            state[2] if state else None, before, model.steps_per_execution
        )
        logs, entries = logs or {}, reading.entries()
        if taken := sorted(logs.keys() & entries.keys()):
            self._notices.warn(f"LogOptimizer replaces the model's own log entries {taken}.")
        added = {**logs, **entries}
        patches.set_epoch_logs(model, added, logs, partial(_of_epoch, reading))
        return (added, state) if is_stateless else added

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._latest and logs is not None:
            logs.update(_of_epoch(self._latest))  # `ReduceLROnPlateau` writes a rate of its own

    def on_train_end(self, logs: Any = None) -> None:
        patches.unset_epoch_logs(self._trained)


def _of_epoch(reading: Reading) -> dict[str, float]:
    record = reading.record()
    mean = record.mean_norm if record.norms_in_mean else math.nan
    return reading.values() | {"gradient_norm": mean}
