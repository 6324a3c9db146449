"""Reading and writing TensorFlow's variables."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from talweg.backend.protocol import (
    Tensor,
    Variable,
)
from talweg.backend.tensorflow import versions


def resource_of(variable: Variable) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def local_copy(variable: Variable) -> Any:
    """This replica's copy. A gather from a mirrored variable itself would read it whole."""
    resource = resource_of(variable)
    if not isinstance(resource, tf.distribute.DistributedValues):
        return resource
    copies = resource.distribute_strategy.experimental_local_results(resource)
    if tf.distribute.in_cross_replica_context() or not tf.distribute.has_strategy():
        return copies[0]
    return next((copy for copy in copies if copy.handle is resource.handle), resource)


def is_on_gpu(variable: Variable) -> bool:
    return bool(tf.DeviceSpec.from_string(local_copy(variable).device).device_type == "GPU")


def has_value(variable: Variable) -> bool:
    return not tf.executing_eagerly() or bool(resource_of(variable).is_initialized())


def was_restored(variables: Sequence[Variable]) -> bool:
    # TensorFlow notes on each object which restore has reached it, and -1 for none.
    return any(getattr(variable, "_self_update_uid", -1) >= 0 for variable in variables)


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(resource_of(variable))


def write(variable: Variable, value: Tensor) -> None:
    resource = resource_of(variable)
    resource.assign(tf.cast(value, resource.dtype), read_value=False)


def share_reads(variable: Variable) -> None:
    """After a gather or a scatter, every read would copy the variable, as a stock lookup's does."""
    resource = resource_of(variable)
    copies = [resource]
    if isinstance(resource, tf.distribute.DistributedValues):
        copies = resource.distribute_strategy.experimental_local_results(resource)
    for copy in copies:
        tf.raw_ops.DisableCopyOnRead(resource=copy.handle)


def integer_rows_dtype(dtype: str, stand_in: str) -> str:
    is_widened = stand_in == "bfloat16" and versions.WIDENS_BFLOAT16_ON_CPU
    if is_widened and not tf.config.get_visible_devices("GPU"):
        return dtype
    # To scatter integers on a GPU, TensorFlow takes the whole variable to the host and back.
    return stand_in


class _IntegersInCheckpoints(keras.Variable):
    """A stand-in for integers, which `tf.train.Checkpoint` files hold, and load only as such.

    A bfloat16 stands in for its own bits, and a float64 for its value.
    """

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        if self.dtype == "bfloat16":
            return {"VARIABLE_VALUE": tf.bitcast(read(self), tf.int16)}
        return {"VARIABLE_VALUE": tf.cast(read(self), tf.int64)}

    def _restore_from_tensors(self, restored: dict[str, Tensor]) -> Any:
        stored = restored["VARIABLE_VALUE"]
        self.assign(tf.bitcast(stored, tf.bfloat16) if stored.dtype == tf.int16 else stored)
        return self.value


def tracing_for_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None
