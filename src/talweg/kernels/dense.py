"""A kernel that runs an element-wise program over many whole tensors, in one call."""

from typing import Any

from talweg.kernels.arithmetic import RowArithmetic
from talweg.kernels.buffers import DTYPE_CODES, Buffer
from talweg.kernels.program import Program
from talweg.kernels.threads import Threads, take_task
from talweg.kernels.vectors import FLOAT_SIZE
from talweg.kernels.writer import Int, Integers, Writer

ENTRY = "run_densely"
"""It checks nothing. No memory that it writes may overlap any other that it is given.

| Argument | Is |
|---|---|
| count | The number of tensors |
| lengths, gradients | int64 arrays: each tensor's length, and the address of its gradient |
| columns | An int64 array: for each tensor in turn, the addresses of its columns |
| numbers | A float32 matrix, with a row for each number and a column for each tensor |
| constants | A float32 array of the program's constants |
| threads, openmp | See `threads.Threads` |
"""

_COUNT, _LENGTHS, _GRADIENTS, _COLUMNS, _NUMBERS, _CONSTANTS, _THREADS, _OPENMP = range(8)
_NEXT_TASK = 8  # the threads share the arguments, and this counter after them

_TASK = 2**16  # floats


def write_entry(module: Any, program: Program) -> None:
    worker = _write_worker(module, program)
    code = Writer(module, ENTRY, _NEXT_TASK)
    shared, work = code.local_integers(_NEXT_TASK + 1), code.cell(0)
    for place, value in enumerate([*code.arguments, code.integer(0)]):
        shared[place] = value
    with code.counting(shared[_COUNT]) as tensor:
        work.set(work.get() + Integers(shared[_LENGTHS])[tensor])
    threads = Threads(shared[_THREADS], shared[_OPENMP])
    threads.run(worker, shared, threads.wanted_for(work.get()))
    code.finish(0)


def _write_worker(module: Any, program: Program) -> Any:
    """Tasks are numbered through all tensors. Each thread passes over those of the others."""
    code = Writer(module, "work", 1)
    code.function.attributes.add("noinline")
    shared = Integers(code.arguments[0])
    counter = shared.address + _NEXT_TASK * 8
    task, first_task = code.cell(take_task(counter)), code.cell(0)
    with code.counting(shared[_COUNT]) as tensor:
        length = Integers(shared[_LENGTHS])[tensor]
        end_task = first_task.get() + (length + (_TASK - 1)) // _TASK
        with code.as_long_as(lambda: task.get() < end_task):
            start = (task.get() - first_task.get()) * _TASK
            _write_task(code, program, shared, tensor, start, code.smaller(length - start, _TASK))
            task.set(take_task(counter))
        first_task.set(end_task)
    code.finish(0)
    return code.function


def _write_task(
    code: Writer, program: Program, shared: Integers, tensor: Int, start: Int, length: Int
) -> None:
    count, width = shared[_COUNT], len(program.columns)
    first_number = shared[_NUMBERS] + tensor * FLOAT_SIZE
    dtype, rows = map(code.integer, (DTYPE_CODES["float32"], program.count_of("number")))
    numbers = Buffer(first_number, dtype, rows, count, count)
    arithmetic = RowArithmetic(code, program, numbers, shared[_CONSTANTS])
    columns = [Integers(shared[_COLUMNS])[tensor * width + place] for place in range(width)]
    vectors = [Integers(shared[_GRADIENTS])[tensor], *columns]
    gradient, *own = [address + start * FLOAT_SIZE for address in vectors]
    arithmetic.update(gradient, own, length)  # as one long row
