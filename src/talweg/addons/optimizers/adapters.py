"""The classes that differ from talweg's in one point each."""

import inspect
from collections.abc import Sequence
from typing import Any

from talweg import optimizers
from talweg._core.serialization import register_as
from talweg.backend import Tensor, Variable, native
from talweg.engine.options import LearningRate
from talweg.optimizers.legacy import LegacyAdam
from talweg.wrappers.averaging.weight_average import Average


@register_as("AddonsLAMB")
class LAMB(optimizers.LAMB):
    """`talweg.optimizers.LAMB`, with `weight_decay` in the place of `weight_decay_rate`."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        name: str = "LAMB",
        **options: Any,
    ) -> None:
        decay = options.pop("weight_decay_rate", 0.0)
        lists = (exclude_from_weight_decay, exclude_from_layer_adaptation)
        options |= {"name": name, "weight_decay": weight_decay or None}
        super().__init__(learning_rate, beta_1, beta_2, epsilon, decay, *lists, **options)


@register_as("AddonsLazyAdam")
class LazyAdam(LegacyAdam):
    """Adam that is lazy for `embeddings`, and for any other variable whose gradient is sparse."""

    lazy_by_default = True

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, name=name, **options)

    def check_tables(self, variables: list[Variable]) -> None:
        """No warning: any variable may yet get a sparse gradient."""

    def keeps_stray_rows(self, variable: Variable) -> bool:
        return bool(self.lazy)


class AveragedOptimizerWrapper(optimizers.AveragedOptimizerWrapper):
    """The base whose `average_op(var, average_var, local_apply_state)` assigns to `average_var`.

    Averages start at zero. Within the op, `iterations` does not yet count the current update,
    and `local_apply_state` holds the rate, as "lr_t"; that argument may be left out.
    """

    starts_at_zero = True
    _earlier_iterations: Tensor | None = None

    @property
    def iterations(self) -> Tensor:
        return super().iterations if self._earlier_iterations is None else self._earlier_iterations

    @property
    def _optimizer(self) -> Any:
        return self.inner_optimizer

    def update_averages(self, entries: list[Average], before: Tensor) -> None:
        count = len(inspect.signature(self.average_op).parameters)

        def update() -> None:
            state = {"lr_t": self.learning_rate}
            # The op has no argument for the count, and reads it from here.
            self._earlier_iterations = native.placed(before)
            try:
                for entry in entries:
                    self.average_op(*(entry.weight, entry.average, state)[:count])
            finally:
                self._earlier_iterations = None

        state = [*(entry.weight for entry in entries), *self.variables]
        native.run_if(self._update_count() != before, update, state)


AveragedOptimizerWrapper.register(optimizers.MovingAverage)
AveragedOptimizerWrapper.register(optimizers.SWA)
