"""Latest weight averaging."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.weight_average import Average


@register
class LatestAverage(AveragedOptimizerWrapper):
    """The mean of the last few snapshots of the weights, which is known as LAWA.

    It forgets old weights completely, at the cost of `window + 1` stored copies of the weights.
    Before the first snapshot, the average is the current weights. Until the window is full, it is
    the mean of the snapshots so far.

    Training goes on with the live weights. To use the averages, pass
    `talweg.callbacks.UseAverages()` to `fit`, or work within `with optimizer.averaged():`.
    `AveragedOptimizerWrapper` describes the other methods.

    The paper is Kaddour, "Stop Wasting My Time! Saving Days of ImageNet and BERT Training with
    Latest Weight Averaging" (2022).

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        window: How many snapshots to keep.
        period: Snapshots are taken after the updates number `period`, `2 * period`, and so on.
        name: The wrapper's name.
        **options: `jit_compile`, which says whether the updates of the averages are compiled: True,
            False, or "auto" to do so where it pays. Also one of `clipnorm`, `clipvalue` or
            `global_clipnorm`. It is set on the wrapped optimizer, which must not clip already.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.LatestAverage(sgd, window=2, period=1)
        >>> for _ in range(3):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> with optimizer.averaged():
        ...     print(weight.numpy().round(3))
        [0.25 2.  ]
    """

    def __init__(
        self, optimizer: Any, window: int, period: int, name: str | None = None, **options: Any
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.window = checks.integer("window", window, minimum=1)
        self.period = checks.integer("period", period, minimum=1)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._taken = self.add_counter("snapshots_taken")
        names = [f"snapshot_{place}" for place in range(self.window)]
        for entry in self._averages:
            entry.snapshots = [self.add_slot(entry.weight, name) for name in names]

    def average_op(self, weight: Tensor, average: Tensor, step: Tensor) -> Tensor:
        return native.where(native.read(self._taken) > 0, average, weight)

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        super().update_averages(entries, before)
        now = self._stage.update_count()
        is_due = (now != before) & (now % self.period == 0)
        state = [self._taken, *(copy for entry in entries for copy in entry.copies())]
        native.run_if(is_due, lambda: self._take_snapshot(entries), state)

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        checks.integer("window", self.window, minimum=1)
        checks.integer("period", self.period, minimum=1)
        if name == "window":
            self._refuse_after_build(name)

    def _take_snapshot(self, entries: list[Average]) -> None:
        taken = native.read(self._taken) + 1
        newest = (taken - 1) % self.window
        for entry in entries:
            weight = entry.read_weight()
            # Summing differences keeps the mean of equal snapshots exact.
            differences = native.zeros_like(weight)
            for place, snapshot in enumerate(entry.snapshots):
                value = native.where(newest == place, weight, native.read(snapshot))
                native.write(snapshot, value)
                differences = differences + native.where(taken > place, value - weight, 0.0)
            count = native.tensor(native.minimum(taken, self.window), entry.dtype)
            native.write(entry.average, weight + differences / count)
        native.write(self._taken, taken)
