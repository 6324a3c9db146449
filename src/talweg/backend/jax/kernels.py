"""Row kernels as calls within a compiled JAX step; see `row_kernels.RowKernels`.

The tables are both arguments and results of the call, so XLA copies any that is still shared.
"""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from talweg.backend import row_kernels
from talweg.backend.jax import meshes, translation, versions
from talweg.backend.jax.settings import is_tracing
from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.kernels import library
from talweg.kernels.buffers import MERGE_OUTPUTS
from talweg.kernels.library import kernel_for, thread_count
from talweg.kernels.program import ADMIT, MEASURE, MERGE, Purpose

translate = translation.translate


def why_not(tables: Sequence[Variable]) -> list[str | None]:
    return [_why_not_any() or meshes.why_not(table) for table in tables]


def _why_not_any() -> str | None:
    if jax.default_backend() != "cpu":
        return row_kernels.NOT_ON_CPU
    if not is_tracing():
        return "on JAX, kernels run only within a compiled step"
    return _why_no_target(MERGE) or _why_no_target(MEASURE)


def why_not_compiled(program: Purpose) -> str | None:
    return library.why_not_compiled(program) or _why_no_target(program)


@cache
def _target(program: Purpose) -> str:
    kernel = kernel_for(program)
    handler = library.new_xla_handler(kernel, versions.foreign_interface())
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))
    jax.ffi.register_ffi_target(kernel.name, capsule, platform="cpu")
    return kernel.name


def _why_no_target(program: Purpose) -> str | None:
    return versions.why_interface_is_unknown() or _why_registering_fails(program)


@cache
def _why_registering_fails(program: Purpose) -> str | None:
    return library.why_load_fails(partial(_target, program))


def _call(program: Purpose, results: list[Any], arguments: list[Any]) -> list[Tensor]:
    start = len(arguments) - len(results)
    is_in_place = kernel_for(program).is_in_place
    aliases = {start + place: place for place in range(len(results))} if is_in_place else None
    call = jax.ffi.ffi_call(
        _target(program), results, input_output_aliases=aliases, vmap_method="sequential"
    )
    return list(call(*arguments))


def _call_everywhere(program: Purpose, results: list[Any], arguments: list[Any]) -> list[Tensor]:
    return meshes.on_each_device(lambda given, _: _call(program, results, given), arguments, [])


def _like(tensors: Sequence[Tensor]) -> list[Any]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors]


def _thread_count() -> int:
    return max(thread_count() // meshes.local_device_count(), 1)


def _flattened(gradients: Sequence[IdsAndValues], are_merged: bool = False) -> list[Tensor]:
    """An unsigned id that turns negative was out of range before."""
    flat = [
        tensor
        for ids, values in gradients
        for tensor in (ids.astype("int64" if ids.dtype.itemsize == 8 else "int32"), values)
    ]
    return flat if are_merged else meshes.gathered(flat)


def update(
    job: row_kernels.RowJob,
    gradients: Sequence[IdsAndValues],
    numbers: Sequence[Tensor],
    are_merged: bool,
) -> None:
    def on_own_rows(given: list[Tensor], columns: list[Tensor]) -> list[Tensor]:
        scalars, *flat = given
        row_counts = [len(x) for x in columns[:: len(job.columns[0])]]
        for place, (own, count) in enumerate(zip(job.columns, row_counts, strict=True)):
            flat[2 * place] = meshes.own_ids(flat[2 * place], own[0], count)
        settings = row_kernels.settings_for(_thread_count(), are_merged, row_counts)
        arguments = [settings, scalars, job.constants, *flat, *columns]
        return _call(job.program, _like(columns), arguments)

    given = [jnp.array(numbers, "float32"), *_flattened(gradients, are_merged)]
    new = iter(meshes.on_each_device(on_own_rows, given, job.columns))
    for columns in job.columns:
        for variable in columns:
            variable.assign(next(new))


def merge(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
    results = [
        jax.ShapeDtypeStruct(shape, dtype)
        for ids, values in gradients
        for shape, dtype in ((ids.shape, "int32"), (values.shape, "float32"), ((1,), "int32"))
    ]
    inputs = row_kernels.merge_inputs(_thread_count(), row_counts)
    merged = _call_everywhere(MERGE, results, [*inputs, *_flattened(gradients)])
    return list(zip(merged[::MERGE_OUTPUTS], merged[1::MERGE_OUTPUTS], strict=True))


def measure(gradients: Sequence[IdsAndValues], row_counts: list[int]) -> Tensor:
    results = [jax.ShapeDtypeStruct((2,), "float32")] * len(gradients)
    inputs = row_kernels.merge_inputs(_thread_count(), row_counts)
    return jnp.stack(_call_everywhere(MEASURE, results, [*inputs, *_flattened(gradients)]))


def admit(settings: Any, keys: Tensor, state: Sequence[Variable]) -> Tensor:
    written = [jnp.zeros(len(keys), "int32"), *(variable.value for variable in state)]
    rows, *new = _call_everywhere(ADMIT, _like(written), [settings, keys, *written])
    for variable, value in zip(state, new, strict=True):
        variable.assign(value)
    return rows
