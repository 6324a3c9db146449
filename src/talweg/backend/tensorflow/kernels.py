"""Row kernels as one Python operation of a TensorFlow graph; see `row_kernels.RowKernels`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from talweg.backend import row_kernels
from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.backend.tensorflow import translation
from talweg.backend.tensorflow.variables import resource_of, share_reads, tracing_for_xla, unshared
from talweg.kernels import library
from talweg.kernels.buffers import buffer_of
from talweg.kernels.library import kernel_for, thread_count
from talweg.kernels.program import ADMIT, MEASURE, MERGE

translate = translation.translate
why_not_compiled = library.why_not_compiled


def why_not(tables: Sequence[Variable]) -> list[str | None]:
    return list(map(_why_not, tables))


def _why_not(table: Variable) -> str | None:
    resource = resource_of(table)
    if tf.distribute.has_strategy() or isinstance(resource, tf.distribute.DistributedValues):
        return row_kernels.SHARDED
    device = tf.DeviceSpec.from_string(resource.device)
    if device.device_type != "CPU" or device.job not in (None, "localhost"):
        return row_kernels.NOT_ON_CPU
    if tracing_for_xla():
        return "TensorFlow's XLA cannot call a kernel; compile the model with `jit_compile=False`"
    return "a SavedModel cannot hold a kernel" if in_save_context() else None


def _threads() -> int:
    return thread_count(tf.config.threading.get_intra_op_parallelism_threads())


def _flattened(gradients: Sequence[IdsAndValues]) -> list[Tensor]:
    return [
        tensor
        for ids, values in gradients
        for tensor in (ids if ids.dtype == tf.int32 else tf.cast(ids, tf.int64), values)
    ]


def update(
    job: row_kernels.RowJob,
    gradients: Sequence[IdsAndValues],
    numbers: Sequence[Tensor],
    are_merged: bool,
) -> None:
    variables = [variable for columns in job.columns for variable in columns]
    row_counts = [columns[0].shape[0] for columns in job.columns]
    kernel, given = kernel_for(job.program), _flattened(gradients)
    settings = row_kernels.settings_for(_threads(), are_merged, row_counts)

    def run(scalars: Any, *arrays: Any) -> bool:
        kernel.run(list(map(buffer_of, (settings, scalars, job.constants, *arrays))))
        return True

    _in_place(run, [tf.stack(list(numbers)), *given], variables, tf.bool, "row_kernel")


def admit(settings: Any, keys: Tensor, state: Sequence[Variable]) -> Tensor:
    kernel = kernel_for(ADMIT)

    def run(keys: Any, *memory: Any) -> Any:
        rows = np.empty(len(keys), "int32")
        kernel.run(list(map(buffer_of, (settings, keys, rows, *memory))))
        return rows

    return tf.ensure_shape(_in_place(run, [keys], state, tf.int32, "admit_keys"), keys.shape[:1])


def _in_place(
    run: Any, given: list[Tensor], variables: Sequence[Variable], dtype: Any, name: str
) -> Tensor:
    """Call `run` with arrays of the tensors, and with the variables' own memory."""

    def checked(*arrays: Any) -> Any:
        if any(array.flags.owndata for array in arrays[len(given) :]):
            raise RuntimeError(
                "This TensorFlow hands a row kernel copies of its tables. Pass `jit_compile=False`."
            )
        return run(*arrays)

    # By then the lookups have let go of the tables, so none has to be copied.
    with tf.control_dependencies([tf.group(given)] if not tf.executing_eagerly() else []):
        memory = list(map(unshared, variables))
    if tf.executing_eagerly():  # where `numpy_function` would pass copies
        return run(*(np.asarray(memoryview(x)) for x in (*given, *memory)))
    result = tf.numpy_function(checked, [*given, *memory], dtype, name=name)
    with tf.control_dependencies([result]):
        for variable in variables:
            share_reads(variable)  # counts as a write, so that later reads wait for the kernel
    return result


def merge(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
    kernel, inputs = kernel_for(MERGE), row_kernels.merge_inputs(_threads(), row_counts)

    def run(*arrays: Any) -> list[Any]:
        outputs = [
            (np.empty(len(values), "int32"), np.empty_like(values), np.empty(1, "int32"))
            for values in arrays[1::2]
        ]
        kernel.run([buffer_of(x) for each in (inputs, arrays, *outputs) for x in each])
        return [x[: count[0]] for ids, sums, count in outputs for x in (ids, sums)]

    dtypes = [tf.int32, tf.float32] * len(gradients)
    merged = tf.numpy_function(
        run, _flattened(gradients), dtypes, stateful=False, name="merge_rows"
    )
    return [
        (tf.ensure_shape(ids, [None]), tf.ensure_shape(sums, [None, *values.shape[1:]]))
        for ids, sums, (_, values) in zip(merged[::2], merged[1::2], gradients, strict=True)
    ]


def measure(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> Tensor:
    kernel, inputs = kernel_for(MEASURE), row_kernels.merge_inputs(_threads(), row_counts)

    def run(*arrays: Any) -> Any:
        results = np.empty((len(row_counts), 2), "float32")
        kernel.run(list(map(buffer_of, (*inputs, *arrays, *results))))
        return results

    results = tf.numpy_function(
        run, _flattened(gradients), tf.float32, stateful=False, name="measure_rows"
    )
    return tf.ensure_shape(results, [len(row_counts), 2])
