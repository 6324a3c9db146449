"""Reading and writing TensorFlow's variables."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from talweg.backend.addresses import array_at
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


def unshared(variable: Variable) -> Tensor:
    """The variable's memory, which no other tensor shares.

    Any scatter makes sure of that, by a copy if need be. Even this one, of no rows.
    """
    resource = resource_of(variable)
    no_rows, zero = np.zeros(0, "int32"), np.zeros((), resource.dtype.as_numpy_dtype)
    tf.raw_ops.ResourceScatterUpdate(resource=resource.handle, indices=no_rows, updates=zero)
    share_reads(variable)
    memory = tf.raw_ops.ReadVariableOp(resource=resource.handle, dtype=resource.dtype)
    # Python's buffers have no bfloat16. The bits are the same memory.
    return tf.bitcast(memory, tf.int16) if memory.dtype == tf.bfloat16 else memory


def own_memory(variable: Variable, is_in_fit: bool) -> Any:
    resource = resource_of(variable)
    device = tf.DeviceSpec.from_string(resource.device)
    is_here = device.device_type == "CPU" and device.job in (None, "localhost")
    if not is_here or isinstance(resource, tf.distribute.DistributedValues):
        return None
    memory = np.asarray(memoryview(unshared(variable)))
    return array_at(memory.ctypes.data, memory.shape, resource.dtype.as_numpy_dtype, memory)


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
