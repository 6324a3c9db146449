"""`tfa.optimizers.average_wrapper`."""

import inspect

from talweg import optimizers
from talweg.addons.keras2.numbers import takes_tensors
from talweg.addons.keras2.wrappers import AddonsAverage
from talweg.backend import Tensor, native
from talweg.wrappers.averaging.weight_average import Average


@takes_tensors
class AveragedOptimizerWrapper(AddonsAverage, optimizers.AveragedOptimizerWrapper):
    """The base whose `average_op(var, average_var, local_apply_state)` assigns to `average_var`.

    Averages start at zero. Within the op, `iterations` does not yet count the current update, and
    `local_apply_state` holds the rate, as "lr_t"; that argument may be left out.

    Args:
        optimizer: Any Keras optimizer, or its name.
        name: The optimizer's name.
        jit_compile: Whether talweg's own averaging may be compiled.
        **clipping: A clip option, which is set on the optimizer within.

    Example:
        >>> class Total(talweg.addons.optimizers.AveragedOptimizerWrapper):
        ...     def average_op(self, var, average_var):
        ...         return average_var.assign(average_var + var)
        >>> weight, optimizer = keras.Variable([1.0]), Total(keras.optimizers.SGD(0.5))
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> optimizer.get_slot(weight, "average").numpy().tolist()
        [0.5]
    """

    starts_at_zero = True
    _earlier_iterations: Tensor | None = None

    @property
    def iterations(self) -> Tensor:
        return super().iterations if self._earlier_iterations is None else self._earlier_iterations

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
        native.run_if(self._stage.update_count() != before, update, state)


AveragedOptimizerWrapper.register(optimizers.MovingAverage)
AveragedOptimizerWrapper.register(optimizers.SWA)
