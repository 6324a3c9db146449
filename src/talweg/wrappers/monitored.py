"""Recording the rate and the gradient norm of each update."""

from typing import Any

from talweg._core.serialization import register
from talweg.backend import Variable, native
from talweg.engine.chain.stage import Stage
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.monitoring_stage import MonitoringStage
from talweg.wrappers.monitoring_stage import Record as Record


@register
class Monitored(OptimizerWrapper):
    """Records the learning rate and the gradient norm of each update, and changes nothing.

    `talweg.callbacks.LogOptimizer` puts what it records into the logs of `fit`. In a loop of your
    own, call `readings()`. It may sit anywhere among other wrappers, as long as it is beneath a
    loss scaler.

    The norm is that of all gradients together. It is taken before clipping, with any loss scale
    divided out and with repeated ids summed. Under gradient accumulation it is the norm of the mean
    over the micro-batches, and so changes once for each real update.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        name: The wrapper's name.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Monitored(keras.optimizers.SGD(0.5, clipnorm=1.0))
        >>> optimizer.apply([keras.ops.array([3.0, 4.0])], [weight])
        >>> optimizer.readings()
        {'learning_rate': 0.5, 'gradient_norm': 5.0}
    """

    _stage: MonitoringStage

    def __init__(self, optimizer: Any, name: str | None = None) -> None:
        super().__init__(optimizer, name)

    def _stage_around(self, inner: Stage) -> Stage:
        self._scaler_skips = self.add_counter("scaler_skips")
        return MonitoringStage(self._supplies(), inner, self._scaler_skips)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        shape = (len(Record._fields),)
        self._record = self.add_variable(shape, dtype=self._widest_dtype, name="record")
        self._has_tables = bool(self.tables())
        self._stage.build(self._record, self)

    def readings(self) -> dict[str, float]:
        """The latest `learning_rate` and `gradient_norm`, and with lazy tables `touched_rows`."""
        if not self.built:
            raise ValueError("Monitored has recorded nothing yet. Take a step first.")
        return self._named(Record(*self._record.numpy().tolist()))

    def _named(self, record: Record) -> dict[str, float]:
        named = {"learning_rate": record.learning_rate, "gradient_norm": record.gradient_norm}
        return named | ({"touched_rows": record.touched_rows} if self._has_tables else {})

    def _restart_mean(self) -> None:
        if self.built:
            record = Record(*self._record.numpy().tolist())
            restarted = list(record._replace(mean_norm=0.0, norms_in_mean=0.0))
            self._record.assign(native.tensor(restarted, self._record.dtype))
