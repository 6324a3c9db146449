"""Lookahead."""

from typing import Any

from talweg._core import checks, keras_private
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Variable, native
from talweg.engine.base import Pairs
from talweg.wrappers.base import OptimizerWrapper


@register
class Lookahead(OptimizerWrapper):
    """Lookahead (Zhang et al., 2019), as in Addons.

    Slow weights start at the initial weights. After every `sync_period` real updates:

        slow += slow_step_size * (weight - slow)
        weight = slow

    Args:
        optimizer: Any Keras optimizer, or its name.
        sync_period: The number of updates between two syncs.
        slow_step_size: In [0, 1].
    """

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str | None = None,
        **clipping: float | None,
    ) -> None:
        super().__init__(optimizer, name, **clipping)
        self.sync_period = checks.integer("sync_period", sync_period, minimum=1)
        self.slow_step_size = checks.fraction("slow_step_size", slow_step_size)

    def quiet_tables(self) -> list[Variable]:
        return []

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._slow = [self.add_slot(variable, "slow") for variable in variables]
        for table in self.tables():
            self._notices.slow_path(
                table, "each of Lookahead's syncs visits every row. Raise `sync_period`."
            )

    def start_state(self) -> None:
        super().start_state()
        for slow, variable in zip(self._slow, keras_private.built_variables(self), strict=True):
            native.write(slow, native.copy(native.read(variable)))

    def apply_pairs(self, pairs: Pairs) -> None:
        before = self.apply_inner(pairs)
        now = self._update_count()
        self.run_if((now != before) & (now % self.sync_period == 0), self._sync)

    def _sync(self) -> None:
        self.settle()
        for slow, variable in zip(self._slow, keras_private.built_variables(self), strict=True):
            if not is_overwritten(variable):
                old = native.read(slow)
                new = native.lerp(
                    old, native.cast_like(native.read(variable), old), self.slow_step_size
                )
                native.write(slow, new)
                native.write(variable, native.copy(new))
