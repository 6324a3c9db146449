"""Stochastic weight averaging."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.closed_form import ClosedFormAverage


def _snapshots_due(updates: Tensor, start: int, period: int) -> Tensor:
    return native.maximum(updates - start + period - 1, 0) // period


@register
class SWA(ClosedFormAverage):
    """Stochastic weight averaging, as in TensorFlow Addons.

    It keeps the plain mean of snapshots of the weights, which are taken at regular intervals. It is
    meant for the last part of a run. Before the first snapshot, the average is the current weights.

    Training goes on with the live weights. To use the averages, pass
    `talweg.callbacks.UseAverages()` to `fit`, or work within `with optimizer.averaged():`.
    `AveragedOptimizerWrapper` describes the other methods.

    The paper is Izmailov et al., "Averaging Weights Leads to Wider Optima and Better
    Generalization" (2018).

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        start_averaging: The first snapshot is taken after update number `start_averaging + 1`.
        average_period: The number of updates between two snapshots.
        name: The wrapper's name.
        **options: `jit_compile`, which says whether the updates of the averages are compiled: True,
            False, or "auto" to do so where it pays. Also one of `clipnorm`, `clipvalue` or
            `global_clipnorm`. It is set on the wrapped optimizer, which must not clip already.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.SWA(sgd, average_period=1)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> with optimizer.averaged():
        ...     print(weight.numpy().round(3))
        [0.55 1.6 ]
    """

    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, name, **options)
        self.start_averaging = checks.integer("start_averaging", start_averaging)
        self.average_period = checks.integer("average_period", average_period, minimum=1)

    def _accept_setting(self, name: str, old: Any) -> None:
        super()._accept_setting(name, old)
        checks.integer("start_averaging", self.start_averaging)
        checks.integer("average_period", self.average_period, minimum=1)
        if self.built and name in ("start_averaging", "average_period"):
            # The snapshots taken so far keep their weight in the mean.
            start = old if name == "start_averaging" else self.start_averaging
            period = old if name == "average_period" else self.average_period
            shift = self._snapshots_due(self._stage.now()) - _snapshots_due(
                self._stage.now(), start, period
            )
            native.write(self._missed, native.read(self._missed) + shift)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        # Around an optimizer that has already trained, these were due but never taken.
        self._missed = self.add_counter("missed_snapshots")
        if not native.was_restored([self._missed]):
            native.write(self._missed, self._snapshots_due(self._stage.now()))

    def _snapshots_due(self, updates: Tensor) -> Tensor:
        return _snapshots_due(updates, self.start_averaging, self.average_period)

    def _oldest_update(self, start: int) -> int:
        return self.start_averaging + 1 + int(self._missed.numpy()) * self.average_period

    def share(self, since: Tensor, until: Tensor, dtype: str) -> Tensor:
        due = self._snapshots_due(until)
        new = native.tensor(due - self._snapshots_due(since), dtype)
        taken = native.tensor(due - native.read(self._missed), dtype)
        return native.where(
            taken > 0, new / native.maximum(taken, 1.0), native.tensor(since < until, dtype)
        )
