"""Running an element-wise function on many tensors, where they lie, in one call of a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from talweg.backend.protocol import FusedJob, Runner, Tensor
from talweg.backend.torch import devices, openmp, translation
from talweg.backend.torch.addresses import Written, addresses_of, layout_of
from talweg.kernels import library
from talweg.kernels.program import Recorder, Traced

_WORTH_COMPILING = 2**13  # elements; some thousand steps repay a compilation, which is then cached


def runner_for(job: FusedJob) -> Runner | None:
    is_wanted = job.jit_compile is True or (
        job.jit_compile == "auto" and job.size() >= _WORTH_COMPILING
    )
    if not (is_wanted and job.is_element_wise) or library.why_not_installed():
        return None
    columns = [variable.value for variables in job.targets for variable in variables]
    if not all(map(devices.is_on_host, [*columns, *job.scalars])):
        return None
    if _written(job, columns) is None or (traced := _traced(job)) is None:
        return None
    kernel = library.dense_kernel(traced.program)
    return kernel and _KernelRunner(job, columns, kernel, traced.constants)


def _lengths_of(job: FusedJob) -> list[int]:
    return [math.prod(variables[0].shape) for variables in job.targets]


def _written(job: FusedJob, columns: list[Tensor]) -> Written | None:
    return Written.of(columns, [n for n in _lengths_of(job) for _ in job.targets[0]])


def _places_of_numbers(job: FusedJob) -> list[int]:
    """The scalars that a kernel can take. If the function reads another, it gets no kernel."""
    return [
        place
        for place, x in enumerate(job.scalars)
        if x.dtype is torch.float32 and x.ndim == (place in job.by_set)
    ]


def _traced(job: FusedJob) -> Traced | None:
    """The function's program, if two traces prove that neither shapes nor neighbours matter."""
    count, places = len(job.targets[0]), _places_of_numbers(job)

    def function(_: Tensor, given: Tensor, *rest: Tensor) -> list[Tensor]:
        numbers = dict(zip(places, rest[count:], strict=True))
        scalars = [numbers.get(place, x) for place, x in enumerate(job.scalars)]
        return job.function(given, list(rest[:count]), scalars)

    def trace(shape: tuple[int, ...], width: int) -> Traced:
        recorder = Recorder(shape[0], width)
        inputs = [recorder.gradient(shape), *(recorder.column(shape) for _ in range(count))]
        inputs += map(recorder.number, range(len(places)))
        return recorder.finish(translation.translate(function, recorder, inputs))

    try:
        vector, matrix = trace((5,), width=1), trace((2, 3), width=3)
    except Exception:  # if it is a fault of the function's, the plain path raises it
        return None
    return vector if repr(vector) == repr(matrix) else None


class _KernelRunner:
    """A `protocol.Runner`. The kernel checks nothing, so this checks every tensor at every step."""

    def __init__(
        self,
        job: FusedJob,
        columns: list[Tensor],
        kernel: Callable[..., int],
        constants: Sequence[float],
    ) -> None:
        self._job, self._columns, self._kernel = job, columns, kernel
        self._weights = [v.value for variables in job.targets for v in variables[: job.borrowed]]
        self._sources = [variable.value for variable in job.sources]
        self._lengths, self._places = _lengths_of(job), _places_of_numbers(job)
        self._length_array = np.array(self._lengths, "int64")
        self._sets = np.array(job.sets, "int64")
        with np.errstate(over="ignore"):
            self._constants = np.array(constants, "float32")
        self._seen_layout: list[list[Any]] = []
        self._written: Written | None = None

    def __call__(self, inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        inputs = inputs or self._sources
        if (layout := layout_of(self._columns, self._weights)) != self._seen_layout:
            self._seen_layout, self._written = layout, _written(self._job, self._columns)
        if (written := self._written) is None:
            return self._run_plainly(inputs, scalars)
        gradients = addresses_of(inputs, self._lengths)
        if gradients is None or written.overlapping(gradients, self._length_array).any():
            inputs = self._copied_where_needed(inputs, written)
            if (gradients := addresses_of(inputs, self._lengths)) is None:
                return self._run_plainly(inputs, scalars)
        numbers = self._numbers(scalars)
        arrays = self._length_array, gradients, written.addresses, numbers, self._constants
        threads = library.thread_count(torch.get_num_threads())
        self._kernel(
            len(inputs), *(x.ctypes.data for x in arrays), threads, openmp.team_of(threads)
        )
        torch.autograd.graph.increment_version(self._weights)  # so that a stale graph is refused

    def _copied_where_needed(self, inputs: Sequence[Tensor], written: Written) -> list[Tensor]:
        """A gradient can be transposed or expanded, or be a weight itself."""
        inputs = [x.contiguous() for x in inputs]
        if (gradients := addresses_of(inputs, self._lengths)) is None:
            return inputs
        overlapping = written.overlapping(gradients, self._length_array)
        return [x.clone() if flag else x for x, flag in zip(inputs, overlapping, strict=True)]

    def _numbers(self, scalars: Sequence[Tensor]) -> np.ndarray[Any, Any]:
        numbers = np.empty((len(self._places), len(self._lengths)), "float32")
        for row, place in enumerate(self._places):
            values = scalars[place].tolist()
            numbers[row] = np.take(values, self._sets) if place in self._job.by_set else values
        return numbers

    def _run_plainly(self, inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        own_scalars = self._job.scalars_of_targets(scalars, torch.unbind)
        for variables, given, own in zip(self._job.targets, inputs, own_scalars, strict=True):
            old = [variable.value for variable in variables]
            new = [x.clone() for x in self._job.function(given, list(old), own)]
            for target, value in zip(old, new, strict=True):
                target.copy_(value)
