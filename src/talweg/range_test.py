"""The learning-rate range test (Smith, 2017)."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.keras_hooks import keras_private, train_function
from talweg._core.keras_hooks.held_optimizers import optimizers_of, standing_in
from talweg._core.keras_hooks.watching import own_writes
from talweg._core.notices import TalwegWarning
from talweg.optimizers.copying import fresh_copy, unbuilt_copy
from talweg.resuming import randomness
from talweg.schedules.plotting import new_axes
from talweg.wrappers.nesting import unwrapped

_SMOOTHING = 0.8
_DIVERGED = 3  # how far the loss may rise above its lowest, in units of the first loss


@dataclass(frozen=True)
class RangeTest:
    """The result of `talweg.find_learning_rate`: the loss at each rate that it tried.

    Attributes:
        learning_rates: The rate of each step that was taken.
        losses: The loss of each of those steps' batches.
        smoothed: An exponential moving average of `losses`.
        suggestion: A tenth of the rate at which the smoothed loss was lowest, but no less than the
            first rate. It is None if the loss never fell.
        monitor: The name of the loss in the logs.

    Example:
        `find_learning_rate` makes one for you. This one is filled in directly, to show its plot.

        >>> from talweg.range_test import RangeTest
        >>> result = RangeTest([0.01, 0.1, 1.0], [2.0, 1.0, 4.0], [2.0, 1.4, 2.5], suggestion=0.01)
        >>> [text.get_text() for text in result.plot().get_legend().get_texts()]
        ['batch', 'smoothed', 'suggestion: 0.01']
    """

    learning_rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None
    monitor: str = "loss"

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss against the learning rate.

        The vertical axis ends a little above where the loss began, so that the divergence does not
        hide the dip. Call `set_ylim` on the result to see more. This needs matplotlib, which
        talweg's extra `plot` installs.

        Args:
            ax: The matplotlib axes to draw on. The default is those of a new figure.

        Returns:
            The matplotlib axes.
        """
        ax = ax or new_axes()
        ax.plot(self.learning_rates, self.losses, alpha=0.3, label="batch")
        ax.plot(self.learning_rates, self.smoothed, label="smoothed")
        if self.suggestion is not None:
            ax.axvline(self.suggestion, linestyle=":", label=f"suggestion: {self.suggestion:.2g}")
        ax.set(xscale="log", xlabel="learning rate", ylabel=self.monitor)
        ax.set_ylim(self._limits())
        ax.legend()
        return ax

    def _limits(self) -> tuple[float, float]:
        smoothed = np.array(self.smoothed)
        lowest = int(np.argmin(np.where(np.isfinite(smoothed), smoothed, np.inf)))
        top = max(self.smoothed[: lowest + 1])
        bottom = min(loss for loss in (*self.losses, *self.smoothed) if math.isfinite(loss))
        bottom = max(bottom, 2 * smoothed[lowest] - top)  # a critic's loss diverges downwards too
        depth = (top - bottom) or abs(top) or 1.0
        return bottom - 0.1 * depth, top + 0.5 * depth


def find_learning_rate(
    model: Any,
    data: Any,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    batch_size: int | None = None,
    verbose: int = 1,
    monitor: str = "loss",
    optimizer: Any = None,
) -> RangeTest:
    """Suggest a learning rate, by training with a rate that grows until the loss diverges.

    The rate grows by the same factor at each batch, from `start` to `end`. The suggestion is a
    tenth of the rate at which the smoothed loss was lowest.

    The test trains with a fresh copy of the optimizer. Afterwards it puts everything in the model
    back as it was, including the model's other optimizers.

    Args:
        model: A built and compiled Keras model.
        data: A tuple `(x, y)` or `(x, y, sample_weight)`, or a data set. It is repeated if it has
            too few batches.
        start: The first rate.
        end: The last rate.
        steps: The number of rates to try, with one batch for each.
        batch_size: The size of a batch, if `data` is arrays. The default is 32.
        verbose: With 0, neither the progress bar nor the suggestion is printed.
        monitor: The name of the loss in the logs, in case a custom `train_step` gives it another
            one. It must be a number that training lowers.
        optimizer: Which of the model's optimizers to test, if not `model.optimizer`. The others go
            on training during the test. An optimizer whose variables the model holds, such as a
            second optimizer on JAX, is not copied. It goes on from its state, and that state is put
            back afterwards.

    Returns:
        A `RangeTest`, which has the `suggestion`, the rates and the losses, and a `plot` method.

    Example:
        The loss of this model is the square of its one weight, so it diverges at rates above 1.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile("sgd", "mse")
        >>> data = np.ones((8, 1)), np.zeros(8)
        >>> result = talweg.find_learning_rate(model, data, 1e-3, 100, steps=30, verbose=0)
        >>> 0.05 < result.suggestion < 1
        True
        >>> layer.kernel.numpy().tolist()  # the model is as it was
        [[1.0]]

    Reference:
        Smith, "Cyclical Learning Rates for Training Neural Networks", 2017, arXiv:1506.01186.
    """
    if checks.positive("end", end) <= checks.positive("start", start):
        checks.reject("end", end, f"above `start`, which is {start}")
    rates = np.geomspace(start, end, checks.integer("steps", steps, minimum=2)).tolist()
    if not isinstance(monitor, str):
        checks.reject("monitor", monitor, "the name of a number in the logs")
    tested = getattr(model, "optimizer", None) if optimizer is None else optimizer
    if not model.built or tested is None:
        raise ValueError(f"The model {model.name!r} must be built, and compiled with an optimizer.")
    held = optimizers_of(model)
    if not any(each is tested for each in held.values()):
        checks.reject("optimizer", optimizer, f"one that the model holds, which are {list(held)}")
    x, y, weights = (
        keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(data, tuple)
        else (data, None, None)
    )
    stand_ins = _stand_ins(model, tested, rates[0])
    progress = keras.utils.Progbar(steps, verbose=verbose, stateful_metrics=["rate", monitor])
    sweep = _Sweep(stand_ins.get(id(tested), tested), rates, monitor, progress)
    in_place = [each for each in held.values() if id(each) not in stand_ins]
    with (
        own_writes(),
        _put_back(model, in_place),
        standing_in(model, stand_ins),
        train_function.set_aside(model),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The epoch clock|`shuffle=True`")
        model.steps_per_execution = 1
        updates = sweep.updates()
        epochs = 1 if isinstance(x, Iterator) else steps
        model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[sweep], sample_weight=weights)
        is_idle = len(held) > 1 and sweep.updates() == updates
    if sweep.other_names is not None:
        checks.reject("monitor", monitor, f"one of the names in the logs, {sweep.other_names}")
    if not sweep.losses or not math.isfinite(sweep.losses[0]):
        raise ValueError(f"The first batch has no finite loss. Received: {sweep.losses[:1]}")
    if is_idle:
        raise ValueError(
            f"The model's `train_step` made no update with {tested.name!r}, so its rate has no "
            f"effect. Pass the optimizer to test as `optimizer=`; the model has {list(held)}."
        )
    # The first few averages are of too few batches to count as a minimum.
    settled = min(len(sweep.losses) // 4, 5)
    lowest = settled + int(np.nanargmin([*sweep.smoothed[settled:], math.inf]))
    has_fallen = settled < lowest < len(sweep.losses)
    if not has_fallen:
        warnings.warn(f"The loss never fell; try a `start` below {start}.", TalwegWarning, 2)
    suggestion = max(rates[lowest] / 10, start) if has_fallen else None
    if verbose and suggestion:
        print(f"Suggested learning rate: {suggestion:.2g}")
    return RangeTest(rates[: len(sweep.losses)], sweep.losses, sweep.smoothed, suggestion, monitor)


def _stand_ins(model: Any, tested: Any, rate: float) -> dict[int, Any]:
    """Copies of the tested optimizer and of unbuilt ones, by the `id` of each original."""
    stand_ins = {
        id(other): unbuilt_copy(other, model.trainable_variables)
        for other in optimizers_of(model).values()
        if other is not tested and not other.built
    }
    main = getattr(model, "optimizer", None)
    in_fit = {id(v) for v in (*model.variables, *(main.variables if main else ()))}
    if tested is main:
        stand_ins[id(tested)] = fresh_copy(tested, model.trainable_variables, rate)
    elif in_fit.isdisjoint(map(id, tested.variables)):  # else JAX's `fit` would not know a copy's
        variables = keras_private.built_variables(tested) if tested.built else None
        stand_ins[id(tested)] = fresh_copy(tested, variables or model.trainable_variables, rate)
        if variables:
            stand_ins[id(tested)].build(variables)
    return stand_ins


@contextmanager
def _put_back(model: Any, optimizers: list[Any]) -> Iterator[None]:
    names = ("optimizer", "steps_per_execution", "history", "stop_training")
    attributes = {name: getattr(model, name) for name in names if hasattr(model, name)}
    state = [variable for optimizer in optimizers for variable in optimizer.variables]
    values = [
        (v, np.array(v.numpy())) for v in (*model.variables, *model.metrics_variables, *state)
    ]
    generators = randomness.get_state()  # `fit` shuffles with them
    try:
        yield
    finally:
        for name in names:
            if name in attributes:
                setattr(model, name, attributes[name])
            elif hasattr(model, name):
                delattr(model, name)
        for variable in model.metrics_variables:  # some were built by the test
            variable.assign(np.zeros(variable.shape))
        for variable, value in values:
            variable.assign(value)
        randomness.set_state(generators)


class _Sweep(keras.callbacks.Callback):
    def __init__(self, optimizer: Any, rates: list[float], monitor: str, progress: Any) -> None:
        super().__init__()
        *_, self.innermost = unwrapped(optimizer)
        self.rates, self.monitor, self.progress = rates, monitor, progress
        self.other_names: list[str] | None = None  # those in the logs, if `monitor` is not
        self.losses: list[float] = []
        self.smoothed: list[float] = []

    def updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.innermost.iterations))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # or the logs would hold the epoch's mean
        self.innermost.learning_rate = self.rates[len(self.losses)]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.monitor not in logs:
            self.other_names, self.model.stop_training = sorted(logs), True
            return
        self.losses.append(float(logs[self.monitor]))
        weights = _SMOOTHING ** np.arange(len(self.losses))[::-1]
        self.smoothed.append(float(np.average(self.losses, weights=weights)))
        is_steady = self.smoothed[-1] - min(self.smoothed) <= _DIVERGED * abs(self.losses[0])
        count = len(self.losses)
        is_over = count == len(self.rates) or not is_steady
        self.progress.update(
            count, [("rate", self.rates[count - 1]), (self.monitor, self.losses[-1])], is_over
        )
        self.model.stop_training = is_over
