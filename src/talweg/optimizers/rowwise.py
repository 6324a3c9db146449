"""One second-moment number for each row of a table."""

import math
from typing import ClassVar

from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer, Slot, Step, tables
from talweg.engine.step import Traits


def squared(gradient: Tensor, step: Step) -> Tensor:
    """`g * g`, or for a row-wise table its mean in each row."""
    if not step.traits.get("rowwise"):
        return gradient * gradient
    axes = list(range(1, len(gradient.shape)))
    return native.total(gradient * gradient, axes, keepdims=True) / math.prod(gradient.shape[1:])


class RowwiseRule(RuleOptimizer):
    """The tables are those of `lazy`; without it, the variables named `embeddings`."""

    rowwise_slots: ClassVar[tuple[str, ...]]
    rowwise: bool

    def traits(self, variable: Variable) -> Traits:
        if self.rowwise and tables.is_table(variable, self.lazy or True):
            return super().traits(variable) | {"rowwise": True, "element_wise": False}
        return super().traits(variable)

    def slots_of(self, variable: Variable, traits: Traits) -> dict[str, Slot]:
        slots = super().slots_of(variable, traits)
        if traits.get("rowwise"):
            shape = (variable.shape[0], *[1] * (len(variable.shape) - 1))
            for name in slots.keys() & self.rowwise_slots:
                slots[name] = slots[name]._replace(shape=shape)
        return slots

    def check_tables(self, variables: list[Variable]) -> None:
        super().check_tables(variables)
        if self.rowwise and not (self.lazy or any(tables.is_table(v, True) for v in variables)):
            self._notices.warn(
                'rowwise=True found no variable named "embeddings", so it has no effect. '
                '`lazy="regex"` picks tables by variable path.'
            )
