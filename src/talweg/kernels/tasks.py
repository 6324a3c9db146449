"""What a kernel does to a table: update its rows, merge its gradient, or measure that."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Protocol

from llvmlite import ir

from talweg.kernels import buffers
from talweg.kernels.arithmetic import RowArithmetic
from talweg.kernels.buffers import DTYPE_CODES, Buffer
from talweg.kernels.merging import Merger, row_address
from talweg.kernels.program import MEASURE, Extent, Program, Purpose
from talweg.kernels.vectors import FLOAT_SIZE, HALF_SIZE, LANES, Chunk, for_each_chunk, prefetch
from talweg.kernels.writer import FLOAT, INT32, Int, Integers

_ROWS_AHEAD = 24  # enough to hide the wait for memory


@dataclass(frozen=True)
class Call:
    """The buffers of a call, as the running code sees them; see `buffers`."""

    descriptions: Int
    table_count: Int
    output_count: int

    def buffer(self, place: Int | int) -> Buffer[Int]:
        fields, count = Integers(self.descriptions), len(Buffer._fields)
        return Buffer(*(fields[place * count + field] for field in range(count)))

    def setting(self, place: Int | int) -> Int:
        return Integers(self.buffer(buffers.SETTINGS).address, INT32)[place]

    def table(self, table: Int) -> "Table":
        given = buffers.FIRST_TABLE + table * 2
        outputs = buffers.FIRST_TABLE + self.table_count * 2 + table * self.output_count
        return Table(
            table,
            self.setting(buffers.ROW_COUNTS + table),
            self.buffer(given),
            self.buffer(given + 1),
            [self.buffer(outputs + place) for place in range(self.output_count)],
            row_address(self.buffer(buffers.CONSTANTS), table),
        )


@dataclass(frozen=True)
class Table:
    place: Int
    row_count: Int
    ids: Buffer[Int]
    values: Buffer[Int]
    outputs: list[Buffer[Int]]
    constants: Int


def is_matrix(buffer: Buffer[Int], dtype: str, rows: Int | int, width: Int | int) -> Int:
    """And contiguous."""
    has_shape = buffer.rows.equals(rows) & buffer.width.equals(width)
    return buffer.dtype.equals(DTYPE_CODES[dtype]) & has_shape & buffer.stride.equals(width)


def _span(buffer: Buffer[Int], row: Int, item_size: int = FLOAT_SIZE) -> tuple[Int, Int]:
    return row_address(buffer, row, item_size), buffer.width * item_size


class Task(Protocol):
    """What `entry` needs to know of a task.

    Attributes:
        is_in_place: Whether its outputs are tables, whose rows threads may share out.
    """

    output_count: int
    number_count: int
    constant_count: int
    is_in_place: bool

    def fits(self, table: Table) -> Int:
        """Whether the outputs are what the task will take them for."""

    def write(self, call: Call, table: Table, merger: Merger, found: Int) -> None:
        """The code for the `found` rows that the merger has listed."""


def task_for(purpose: Purpose) -> Task:
    if isinstance(purpose, Program):
        return UpdateRows(purpose)
    return MeasureRows() if purpose == MEASURE else MergeRows()


class UpdateRows:
    is_in_place = True

    def __init__(self, program: Program) -> None:
        self._program = program
        self._apart = program.columns[: len(program.columns) - program.fields]
        self.output_count = len(self._apart) + bool(program.fields)
        sizes = [FLOAT_SIZE if narrow is None else HALF_SIZE for narrow in program.narrow]
        self._sizes = sizes[: self.output_count]
        self.number_count = program.count_of("number")
        self.constant_count = program.count_of("constant")

    def fits(self, table: Table) -> Int:
        widths: dict[Extent, Int | int] = {Extent.ROW: 1, Extent.ENTRY: table.outputs[0].width}
        fits = table.values.width.equals(widths[self._program.gradient])
        wanted = [*(widths[extent] for extent in self._apart), self._program.fields]
        for column, size, width in zip(table.outputs, self._sizes, wanted, strict=False):
            dtypes = ["float32"] if size == FLOAT_SIZE else ["bfloat16", "int16"]
            fits &= reduce(or_, (is_matrix(column, d, table.row_count, width) for d in dtypes))
        return fits

    def write(self, call: Call, table: Table, merger: Merger, found: Int) -> None:
        code, are_merged = merger.code, call.setting(buffers.ARE_MERGED).differs(0)
        numbers = call.buffer(buffers.NUMBERS)
        first = numbers.address + code.smaller(table.place, numbers.width - 1) * FLOAT_SIZE
        own = numbers._replace(address=first)
        arithmetic = RowArithmetic(code, self._program, own, table.constants)
        columns = list(zip(table.outputs, self._sizes, strict=True))
        with code.counting(found, start=-_ROWS_AHEAD) as index:
            ahead = index + _ROWS_AHEAD
            with code.when(ahead < found):
                row, place = merger.rows[ahead], merger.first[ahead]
                wanted = [_span(column, row, size) for column, size in columns]
                wanted.append(_span(table.values, place))
                prefetch(code, wanted, table.outputs[0].width)
            with code.when(index >= 0):
                gradient, is_touched = merger.gradient_of(index, table.values)
                with code.when(is_touched | are_merged):
                    row = merger.rows[index]
                    rows = [row_address(column, row, size) for column, size in columns]
                    rows += [rows[-1] + n * FLOAT_SIZE for n in range(1, self._program.fields)]
                    arithmetic.update(gradient, rows, table.outputs[0].width, row)


class MergeRows:
    """Lists the touched rows in the order of their first ids, and pads as `merge_rows` does."""

    output_count, number_count, constant_count = buffers.MERGE_OUTPUTS, 0, 0
    is_in_place = False

    def fits(self, table: Table) -> Int:
        (ids, sums, count), length = table.outputs, table.ids.rows
        fits = is_matrix(ids, "int32", length, 1) & is_matrix(count, "int32", 1, 1)
        return fits & is_matrix(sums, "float32", length, table.values.width)

    def write(self, call: Call, table: Table, merger: Merger, found: Int) -> None:
        code, (ids, sums, count), kept = merger.code, table.outputs, merger.code.cell(0)
        with code.counting(found) as index:
            with code.when(index + _ROWS_AHEAD < found):
                ahead = merger.first[index + _ROWS_AHEAD]
                prefetch(code, [_span(table.values, ahead)], sums.width)
            gradient, is_touched = merger.gradient_of(index, table.values)
            with code.when(is_touched):
                Integers(ids.address, INT32)[kept.get()] = merger.rows[index]
                row = row_address(sums, kept.get())
                for_each_chunk(
                    code, sums.width, lambda chunk: chunk.store(row, chunk.load(gradient))
                )
                kept.set(kept.get() + 1)
        Integers(count.address, INT32)[0] = kept.get()
        padding = ids.rows - kept.get()
        with code.counting(padding) as place:
            Integers(ids.address, INT32)[kept.get() + place] = table.row_count
        rest = row_address(sums, kept.get())
        code.call_with_integers("memset", rest, 0, padding * sums.width * FLOAT_SIZE)


class MeasureRows:
    """Gives the merged gradient's norm and the number of its rows, without writing it out."""

    output_count, number_count, constant_count = 1, 0, 0
    is_in_place = False

    def fits(self, table: Table) -> Int:
        return is_matrix(table.outputs[0], "float32", 2, 1)

    def write(self, call: Call, table: Table, merger: Merger, found: Int) -> None:
        code, builder, values = merger.code, merger.code.builder, table.values
        double = ir.DoubleType()  # in which no sum of float32 squares overflows
        doubles = ir.VectorType(double, LANES)
        squares, kept = code.local(doubles), code.cell(0)
        builder.store(doubles([0.0] * LANES), squares)
        with code.counting(found) as index:
            with code.when(index + _ROWS_AHEAD < found):
                ahead = merger.first[index + _ROWS_AHEAD]
                prefetch(code, [_span(values, ahead)], values.width)
            gradient, is_touched = merger.gradient_of(index, values)

            def add(chunk: Chunk) -> None:
                wide = builder.fpext(chunk.load(gradient), doubles)
                builder.store(
                    builder.fadd(builder.load(squares), builder.fmul(wide, wide)), squares
                )

            for_each_chunk(code, values.width, add)
            kept.set(kept.get() + code.select(is_touched, 1, 0))
        lanes = [builder.extract_element(builder.load(squares), INT32(i)) for i in range(LANES)]
        norm = code.call("llvm.sqrt.f64", double, [reduce(builder.fadd, lanes)])
        results = builder.fptrunc(norm, FLOAT), builder.sitofp(kept.get().value, FLOAT)
        for place, result in enumerate(results):
            builder.store(result, code.pointer(row_address(table.outputs[0], place), FLOAT))
