"""Skipping steps whose gradient is not finite."""

import operator
import threading
from functools import reduce
from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine.base import Pairs
from talweg.engine.gradients import values_of
from talweg.wrappers.base import OptimizerWrapper


def all_finite(pairs: Pairs) -> Tensor:
    return reduce(operator.and_, (native.all_finite(native.tensor(values_of(g))) for g, _ in pairs))


@register
class SkipNonFinite(OptimizerWrapper):
    """A step with a NaN or infinite gradient changes nothing but the count `skipped`.

    Past `max_consecutive` such steps in a row, training stops with a `FloatingPointError`
    (in a TensorFlow graph, an `InvalidArgumentError` with the same text). An XLA step cannot
    raise and keep its variables, so there all later steps are skipped too, and `fit` raises when
    it next can: at the end of an epoch on JAX, and at its own end on TensorFlow.

    Args:
        optimizer: Any Keras optimizer, or its name.
        max_consecutive: How many steps in a row may be skipped; None for no limit.

    Attributes:
        skipped: The number of skipped steps, as a variable.
        consecutive: How many of the latest steps were skipped.
    """

    def __init__(
        self, optimizer: Any, max_consecutive: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        if max_consecutive is not None:
            max_consecutive = checks.integer("max_consecutive", max_consecutive)
        self.max_consecutive = max_consecutive
        self.skipped = self.add_counter("skipped")
        self.consecutive = self.add_counter("consecutive")
        self._overrun = threading.Event()
        self._reported = False

    @property
    def variables(self) -> list[Variable]:
        # The one thing that JAX's `fit` asks of an optimizer between two epochs.
        if self._overrun.is_set() and not self._reported:
            self._reported = True
            raise self._error()
        return super().variables

    def _error(self) -> FloatingPointError:
        return FloatingPointError(
            f"Training stopped: more than max_consecutive={self.max_consecutive} steps in a row "
            "had a non-finite gradient. The weights are those of the last finite step."
        )

    def apply_pairs(self, pairs: Pairs) -> None:
        pairs = self.with_table_rows(pairs)
        limit, run = self.max_consecutive, native.copy(native.read(self.consecutive))
        proceed = all_finite(pairs)
        if limit is not None and not native.can_raise():
            proceed = proceed & (run <= limit)

        def step() -> None:
            self.apply_inner(pairs)

        self.run_if(proceed, step)
        skip = native.cast_like(~proceed, run)
        native.write(self.skipped, native.read(self.skipped) + skip)
        native.write(self.consecutive, (run + 1) * skip)
        if limit is not None:
            # Reading both back makes a graph finish its writes before it fails.
            counted = native.read(self.skipped) > 0
            overrun = counted & (native.read(self.consecutive) > limit)
            native.raise_if(overrun, self._error(), self._overrun.set)

    def end_fit(self, variables: list[Variable]) -> None:
        super().end_fit(variables)
        if (
            self.max_consecutive is not None
            and int(self.consecutive.numpy()) > self.max_consecutive
        ):
            self.consecutive.assign(0)  # so that a later `fit` can go on
            self._overrun.clear()
            reported, self._reported = self._reported, False
            if not reported:
                raise self._error()
