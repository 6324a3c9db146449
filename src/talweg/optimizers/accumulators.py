"""Pointing out an initial accumulator that is far larger than a table's squared gradients."""

import keras
import numpy as np

from talweg._core.variables import path_of, plain_number
from talweg.backend import Variable, native
from talweg.engine import RuleOptimizer
from talweg.engine.state import rounding
from talweg.engine.update.parameter import Parameter

_LONG_RUN = 10_000  # updates


class SummingRule(RuleOptimizer):
    """A rule that divides by the root of its slot "accumulator", a sum of squared gradients.

    A mean over a large batch gives each row a tiny gradient. If the sum starts far above those, the
    rule is plain SGD at a rate at which the table learns nothing.
    """

    initial_accumulator_value: float
    _has_judged_accumulators = False

    def end_fit(self, variables: list[Variable]) -> None:
        super().end_fit(variables)
        if self._has_judged_accumulators or not (self.built and self.initial_accumulator_value):
            return
        if updates := int(plain_number(self.iterations)):
            self.__dict__["_has_judged_accumulators"] = True  # it takes a pass over each
            for table in self._rule_stage.moving_tables():
                self._judge(table, updates)

    def _judge(self, table: Parameter, updates: int) -> None:
        initial, accumulator = self.initial_accumulator_value, table.slots["accumulator"]
        stored = np.array(initial, "bfloat16" if "accumulator" in table.narrow else table.dtype)
        # The bits of positive numbers have the order of the numbers.
        largest = rounding.widened(keras.ops.max(native.read(accumulator)), table.dtype)
        added = plain_number(largest) - float(stored)
        if added * max(_LONG_RUN / updates, 1.0) < initial:
            self._notices.warn(
                f"initial_accumulator_value={initial} swamps the gradients of "
                f"{path_of(table.variable)!r}, so it hardly learns: {updates:,} updates have added "
                f"at most {added:.1g} to it. Pass `initial_accumulator_value=0`."
            )
