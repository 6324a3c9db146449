"""`talweg.keys` within a `tf.data` pipeline, which any back end may be fed by."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def is_tensor(values: Any) -> bool:
    return isinstance(values, tf.Tensor | tf.RaggedTensor)


@tf.autograph.experimental.do_not_convert
def keys_of_tensor(values: Any, keys_of_array: Callable[[Any], Any]) -> Any:
    if isinstance(values, tf.RaggedTensor):
        return values.with_flat_values(keys_of_tensor(values.flat_values, keys_of_array))
    if values.dtype.is_integer:
        return tf.bitcast(tf.cast(values, tf.int64), tf.int32)
    if values.dtype != tf.string:
        raise ValueError(f"Ids must be integers or strings. Received: dtype={values.dtype.name}")
    flat = tf.numpy_function(keys_of_array, [tf.reshape(values, [-1])], tf.int32, stateful=False)
    shaped = tf.reshape(flat, tf.concat([tf.shape(values), [2]], 0))
    return tf.ensure_shape(shaped, values.shape.concatenate([2]))
