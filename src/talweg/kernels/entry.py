"""A kernel's entry point, which checks every buffer and then shares the work among threads.

Each row is summed and updated by one thread in one order, so their number changes no result.
"""

from functools import reduce
from operator import and_
from typing import Any

from talweg.kernels import buffers, huge_pages
from talweg.kernels.buffers import Status
from talweg.kernels.merging import Merger
from talweg.kernels.tasks import Call, Table, Task, is_matrix
from talweg.kernels.threads import Threads, take_task
from talweg.kernels.writer import Int, Integers, Writer

ENTRY = "run"
"""From the address of the buffers' descriptions, their number and `openmp`, to a `Status`."""

_LEAST_WORK_AN_ID = 16  # a narrow row costs a cache line all the same
# What the threads share, on the caller's stack.
_DESCRIPTIONS, _TABLES, _PARTS, _MOST_IDS, _WIDEST, _NEXT_TASK, _SHARED_SIZE = range(7)


def write_entry(module: Any, task: Task) -> None:
    worker = _write_worker(module, task)
    code = Writer(module, ENTRY, 3)
    descriptions, count, openmp = code.arguments
    of_tables, per_table = count - buffers.FIRST_TABLE, 2 + task.output_count
    call = Call(descriptions, of_tables // per_table, task.output_count)
    require(code, (of_tables > 0) & (of_tables % per_table).equals(0))
    require(code, _shared_buffers_fit(call, task))
    most_ids, widest, work = code.cell(0), code.cell(0), code.cell(0)
    with code.counting(call.table_count) as place:
        table = call.table(place)
        require(code, _gradient_fits(table) & task.fits(table))
        most_ids.set(code.larger(table.ids.rows, most_ids.get()))
        widest.set(code.larger(table.values.width, widest.get()))
        width = code.larger(table.values.width, table.outputs[0].width)
        work.set(work.get() + table.ids.rows * code.larger(width, _LEAST_WORK_AN_ID))
    if task.is_in_place:
        with code.when(call.setting(buffers.HUGE_PAGES).differs(0)):
            huge_pages.move_when_due(code, call)
    threads = Threads(call.setting(buffers.THREADS), openmp)
    wanted = threads.wanted_for(work.get())
    parts = (wanted - 1) // call.table_count + 1 if task.is_in_place else code.integer(1)
    shared = code.local_integers(_SHARED_SIZE)
    shared[_DESCRIPTIONS], shared[_TABLES], shared[_PARTS] = descriptions, call.table_count, parts
    shared[_MOST_IDS], shared[_WIDEST], shared[_NEXT_TASK] = most_ids.get(), widest.get(), 0
    threads.run(worker, shared, code.smaller(wanted, call.table_count * parts))
    # A thread that has its memory goes on until all tasks are done.
    code.finish(code.select(shared[_NEXT_TASK] > 0, Status.DONE.value, Status.NO_MEMORY.value))


def require(code: Writer, condition: Int) -> None:
    with code.when(~condition):
        code.finish(Status.BAD_BUFFERS.value)


def _shared_buffers_fit(call: Call, task: Task) -> Int:
    settings, numbers, constants = map(call.buffer, range(buffers.FIRST_TABLE))
    return (
        is_matrix(settings, "int32", call.table_count + buffers.ROW_COUNTS, 1)
        & is_matrix(numbers, "float32", numbers.rows, numbers.width)
        & (numbers.width.equals(1) | numbers.width.equals(call.table_count))
        & (numbers.rows >= task.number_count)
        & is_matrix(constants, "float32", call.table_count, constants.width)
        & (constants.width >= task.constant_count)
    )


def _gradient_fits(table: Table) -> Int:
    ids, values = table.ids, table.values
    return (
        (is_matrix(ids, "int32", values.rows, 1) | is_matrix(ids, "int64", values.rows, 1))
        & (ids.rows >= 0)
        & (ids.rows <= buffers.MOST_IDS)
        & values.dtype.equals(buffers.DTYPE_CODES["float32"])
        & (values.width >= 0)
        & (values.stride >= 0)
    )


def _write_worker(module: Any, task: Task) -> Any:
    code = Writer(module, "work", 1)
    code.function.attributes.add("noinline")
    shared = Integers(code.arguments[0])
    call, parts = Call(shared[_DESCRIPTIONS], shared[_TABLES], task.output_count), shared[_PARTS]
    merger, taken = Merger.allocate(code, shared[_MOST_IDS], shared[_WIDEST]), code.cell(0)

    def has_next_task() -> Int:
        taken.set(take_task(shared.address + _NEXT_TASK * 8))
        return taken.get() < call.table_count * parts

    has_memory = reduce(and_, (address.differs(0) for address in merger.addresses()))
    with code.when(has_memory), code.as_long_as(has_next_task):
        table = call.table(taken.get() // parts)
        found = merger.find_rows(table.ids, table.row_count, taken.get() % parts, parts)
        task.write(call, table, merger, found)
    for address in merger.addresses():
        code.release(address)
    code.finish(0)
    return code.function
