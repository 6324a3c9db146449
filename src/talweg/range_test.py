"""The learning-rate range test (Smith, 2017)."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.notices import TalwegWarning
from talweg._core.watching import own_writes
from talweg.optimizers.copying import fresh_copy
from talweg.schedules.plotting import new_axes
from talweg.wrappers.nesting import unwrapped

_SMOOTHING = 0.8
_DIVERGED = 3  # how far the loss may rise above its lowest, in units of the first loss


@dataclass(frozen=True)
class RangeTest:
    """What `find_learning_rate` saw.

    Attributes:
        learning_rates: The rate of each step taken.
        losses: The loss of each batch.
        smoothed: Their moving average.
        suggestion: A tenth of the rate at the lowest smoothed loss; None if the loss never fell.
    """

    learning_rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss over the rate, and return the matplotlib axes."""
        ax = ax or new_axes()
        ax.plot(self.learning_rates, self.losses, alpha=0.3, label="batch")
        ax.plot(self.learning_rates, self.smoothed, label="smoothed")
        if self.suggestion is not None:
            ax.axvline(self.suggestion, linestyle=":", label=f"suggestion: {self.suggestion:.2g}")
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        ax.legend()
        return ax


def find_learning_rate(
    model: Any,
    data: Any,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    verbose: int = 1,
) -> RangeTest:
    """Train with a rate that grows from `start` to `end`, until the loss diverges.

    It trains with a fresh copy of the optimizer, and then puts everything in the model back.

    Args:
        model: A built and compiled Keras model.
        data: A tuple `(x, y)` or `(x, y, sample_weight)`, or a data set; it is repeated if short.
        start: The first rate.
        end: The last rate.
        steps: How many batches lie between them.
        batch_size: For arrays; 32 by default.
        verbose: 0 hides the progress bar.
    """
    if checks.positive("end", end) <= checks.positive("start", start):
        checks.reject("end", end, f"above `start`, which is {start}")
    rates = np.geomspace(start, end, checks.integer("steps", steps, minimum=2)).tolist()
    if not model.built or getattr(model, "optimizer", None) is None:
        raise ValueError(f"The model {model.name!r} must be built, and compiled with an optimizer.")
    x, y, weights = (
        keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(data, tuple)
        else (data, None, None)
    )
    sweep = _Sweep(
        rates, keras.utils.Progbar(steps, verbose=verbose, stateful_metrics=["rate", "loss"])
    )
    with own_writes(), _put_back(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The epoch clock|`shuffle=True`")
        model.optimizer = fresh_copy(model.optimizer, model.trainable_variables, rates[0])
        model.steps_per_execution = 1
        model.train_function = None
        epochs = 1 if isinstance(x, Iterator) else steps
        model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[sweep], sample_weight=weights)
    if not sweep.losses or not math.isfinite(sweep.losses[0]):
        raise ValueError(f"The first batch has no finite loss. Received: {sweep.losses[:1]}")
    # The first few averages are of too few batches to count as a minimum.
    settled = min(len(sweep.losses) // 4, 5)
    lowest = settled + int(np.nanargmin([*sweep.smoothed[settled:], math.inf]))
    has_fallen = settled < lowest < len(sweep.losses)
    if not has_fallen:
        warnings.warn(f"The loss never fell; try a `start` below {start}.", TalwegWarning, 2)
    suggestion = max(rates[lowest] / 10, start) if has_fallen else None
    if verbose and suggestion:
        print(f"Suggested learning rate: {suggestion:.2g}")
    return RangeTest(rates[: len(sweep.losses)], sweep.losses, sweep.smoothed, suggestion)


@contextmanager
def _put_back(model: Any) -> Iterator[None]:
    names = ("optimizer", "train_function", "steps_per_execution", "history", "stop_training")
    attributes = {name: getattr(model, name) for name in names if hasattr(model, name)}
    values = [(v, np.array(v.numpy())) for v in (*model.variables, *model.metrics_variables)]
    generators = random.getstate(), np.random.get_state()  # `fit` shuffles with them
    try:
        yield
    finally:
        for name in names:
            if name in attributes:
                setattr(model, name, attributes[name])
            elif name in vars(model):
                delattr(model, name)
        for variable in model.metrics_variables:  # some were built by the test
            variable.assign(np.zeros(variable.shape))
        for variable, value in values:
            variable.assign(value)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


class _Sweep(keras.callbacks.Callback):
    def __init__(self, rates: list[float], progress: Any) -> None:
        super().__init__()
        self.rates, self.progress = rates, progress
        self.losses: list[float] = []
        self.smoothed: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # or the logs would hold the epoch's mean
        *_, innermost = unwrapped(self.model.optimizer)
        innermost.learning_rate = self.rates[len(self.losses)]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.losses.append(float(logs["loss"]))
        weights = _SMOOTHING ** np.arange(len(self.losses))[::-1]
        self.smoothed.append(float(np.average(self.losses, weights=weights)))
        is_steady = self.smoothed[-1] - min(self.smoothed) <= _DIVERGED * abs(self.losses[0])
        count = len(self.losses)
        is_over = count == len(self.rates) or not is_steady
        self.progress.update(
            count, [("rate", self.rates[count - 1]), ("loss", self.losses[-1])], is_over
        )
        self.model.stop_training = is_over
