"""Moving tables onto Linux's huge pages, where a row at a random place costs far less to reach.

Moving a page copies it, which only thousands of steps repay, and nobody knows how long a run will
last. So nothing moves in a set of tables' first second. Then a call moves at most one page, times
that, and makes all kernels of the process wait so long that moving takes a twentieth of the time.
The first second's share is the reserve for a page that Linux is slow to find.

A `fork` undoes the move, so the tables are gone over again and again. That costs next to nothing
for a page that is still huge.
"""

import ctypes

from talweg.kernels.buffers import DTYPE_CODES, Buffer
from talweg.kernels.tasks import Call
from talweg.kernels.vectors import FLOAT_SIZE, HALF_SIZE
from talweg.kernels.writer import INT32, Int, Integers, Writer

_MADV_HUGEPAGE, _MADV_COLLAPSE, _CLOCK_MONOTONIC = 14, 25, 1
_HUGE_PAGE = 2**21
_SECOND = 10**9
_WAIT_AT_FIRST, _WAIT_BETWEEN_PASSES = _SECOND, 10 * _SECOND
_FEWEST_CALLS = 16  # tables that are copied at each step never get there
_RUN_TIME_PER_MOVING_TIME = 20

# The schedule: when the next page may move, and then a record for each set of tables.
_RECORDS = 64
_SIGNATURE, _LAST_CALL, _CALLS, _DUE, _NEXT_PAGE, _RECORD_SIZE = range(6)
SCHEDULE = (ctypes.c_int64 * (1 + _RECORDS * _RECORD_SIZE))()
"""Shared by all kernels, with no lock. A lost write moves a page early or late, and only that."""

PARAMETER = "schedule_address"


def move_when_due(code: Writer, call: Call) -> None:
    schedule, now = Integers(code.parameter(PARAMETER)), _now(code)
    record = _record_of_tables(code, call, schedule, now)
    record[_LAST_CALL], record[_CALLS] = now, record[_CALLS] + 1
    is_due = (record[_CALLS] >= _FEWEST_CALLS) & (now >= record[_DUE]) & (now >= schedule[0])
    with code.when(is_due):
        page = _address_of_page(code, call, record[_NEXT_PAGE])
        with code.when(page.differs(0)):
            for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):  # a refusal changes nothing
                code.call_with_integers("madvise", page, _HUGE_PAGE, advice, result=INT32)
            schedule[0] = now + (_now(code) - now) * _RUN_TIME_PER_MOVING_TIME
            record[_NEXT_PAGE] = record[_NEXT_PAGE] + 1
        with code.when(page.equals(0)):
            record[_NEXT_PAGE], record[_DUE] = 0, now + _WAIT_BETWEEN_PASSES


def _now(code: Writer) -> Int:
    """In nanoseconds. A clock that fails stays at 0, and so nothing is ever due."""
    time = code.local_integers(2)
    time[0] = time[1] = 0
    code.call_with_integers("clock_gettime", _CLOCK_MONOTONIC, time.address, result=INT32)
    return time[0] * _SECOND + time[1]


def _record_of_tables(code: Writer, call: Call, schedule: Integers, now: Int) -> Integers:
    """Tables are known by their addresses. New ones take the record that has been idle longest."""
    signature = code.cell(0)
    with code.counting(call.table_count) as place:
        for column in call.table(place).outputs:
            signature.set(signature.get() * 31 + column.address)
    first = schedule.address + 8
    own, stalest = code.cell(0), code.cell(first)
    with code.counting(code.integer(_RECORDS)) as index:
        each = Integers(first + index * _RECORD_SIZE * 8)
        with code.when(each[_SIGNATURE].equals(signature.get())):
            own.set(each.address)
        with code.when(each[_LAST_CALL] < Integers(stalest.get())[_LAST_CALL]):
            stalest.set(each.address)
    record = Integers(code.select(own.get().differs(0), own.get(), stalest.get()))
    with code.when(record[_SIGNATURE].differs(signature.get())):
        record[_SIGNATURE], record[_DUE] = signature.get(), now + _WAIT_AT_FIRST
        record[_CALLS] = record[_NEXT_PAGE] = 0
    return record


def _address_of_page(code: Writer, call: Call, number: Int) -> Int:
    """The pages are numbered through all columns of all tables. After the last, the result is 0."""
    address, rest = code.cell(0), code.cell(number)
    with code.counting(call.table_count) as place:
        for column in call.table(place).outputs:
            start, count = _whole_pages(code, column)
            with code.when((rest.get() >= 0) & (rest.get() < count)):
                address.set(start + rest.get() * _HUGE_PAGE)
            rest.set(rest.get() - count)
    return address.get()


def _whole_pages(code: Writer, column: Buffer[Int]) -> tuple[Int, Int]:
    """The address of the first huge page that lies within the column, and how many do."""
    start = (column.address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
    size = code.select(column.dtype.equals(DTYPE_CODES["float32"]), FLOAT_SIZE, HALF_SIZE)
    end = column.address + column.rows * column.width * size
    return start, code.larger((end - start) // _HUGE_PAGE, 0)
