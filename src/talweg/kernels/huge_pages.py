"""Moving tables onto Linux's huge pages, where a row at a random place costs far less to reach.

That copies each table once, 2 MB at a time. So it waits until the same tables have been through
enough calls to promise a long run, and is repeated ever more rarely, as a `fork` undoes it.
"""

from llvmlite import ir

from talweg.kernels.buffers import Buffer
from talweg.kernels.tasks import Call
from talweg.kernels.vectors import FLOAT_SIZE
from talweg.kernels.writer import INT32, INT64, Int, Integers, Writer

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_HUGE_PAGE = 2**21
_BYTES_A_CALL = 2**25  # each call so far has earned the copying of this many
_FEWEST_CALLS = 16
_REMEMBERED = 61  # sets of tables


def _size(column: Buffer[Int]) -> Int:
    return column.rows * column.width * FLOAT_SIZE


def move_when_due(code: Writer, call: Call) -> None:
    signature, size = code.cell(0), code.cell(0)
    with code.counting(call.table_count) as place:
        for column in call.table(place).outputs:
            signature.set(signature.get() * 31 + column.address)
            size.set(size.get() + _size(column))
    calls = _count_call(code, signature.get())
    period = code.larger(size.get() // _BYTES_A_CALL, _FEWEST_CALLS)
    periods = calls // period
    is_due = (calls % period).equals(0) & (periods & (periods - 1)).equals(0)
    with code.when(is_due), code.counting(call.table_count) as place:
        for column in call.table(place).outputs:
            start = (column.address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
            end = (column.address + _size(column)) & -_HUGE_PAGE
            with code.when(start < end):
                for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):  # a refusal changes nothing
                    code.call_with_integers("madvise", start, end - start, advice, result=INT32)


def _count_call(code: Writer, signature: Int) -> Int:
    """Of those on the same tables. A count that is lost only delays the move."""
    type = ir.ArrayType(INT64, 2 * _REMEMBERED)
    memory = ir.GlobalVariable(code.module, type, "calls_by_tables")
    memory.initializer, memory.linkage = type(None), "internal"
    entry = Integers(code.address_of(memory) + (signature >> 6) % _REMEMBERED * 16)
    calls = code.select(entry[0].equals(signature), entry[1] + 1, 1)
    entry[0], entry[1] = signature, calls
    return calls
