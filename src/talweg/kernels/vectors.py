"""Going over a row of floats several at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from talweg.kernels.writer import BIT, FLOAT, INT32, INT64, VOID, Int, Writer

LANES = 8
"""The same on every machine, so that a row's sum is too."""

VECTOR = ir.VectorType(FLOAT, LANES)
ZEROS = VECTOR([0.0] * LANES)
HALVES = ir.VectorType(ir.IntType(16), LANES)
FLOAT_SIZE, HALF_SIZE = 4, 2
_CACHE_LINE = 64


def spread(code: Writer, scalar: Any) -> Any:
    """The scalar in every lane."""
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = code.builder.insert_element(empty, scalar, INT32(0))
    return code.builder.shuffle_vector(first, empty, ir.VectorType(INT32, LANES)([0] * LANES))


@dataclass(frozen=True)
class Chunk:
    """`LANES` entries of a row from `start` on; at the row's end, only those in `mask`."""

    code: Writer
    start: Int
    mask: Any = None

    def whole(self) -> "Chunk":
        """For a scratch row, which has room to spare."""
        return Chunk(self.code, self.start)

    def _place(self, row: Int, type: Any) -> tuple[Any, int, str]:
        """The pointer, its alignment, and the end of the names of LLVM's masked operations."""
        size, lane = (FLOAT_SIZE, "f32") if type == VECTOR else (HALF_SIZE, "i16")
        return self.code.pointer(row + self.start * size, type), size, f"v{LANES}{lane}.p0"

    def load(self, row: Int, type: Any = VECTOR) -> Any:
        """The lanes beyond the row are 0, and their memory is not touched."""
        pointer, size, suffix = self._place(row, type)
        if self.mask is None:
            return self.code.builder.load(pointer, align=size)
        arguments = [pointer, INT32(size), self.mask, type(None)]
        return self.code.call(f"llvm.masked.load.{suffix}", type, arguments)

    def store(self, row: Int, values: Any) -> None:
        pointer, size, suffix = self._place(row, values.type)
        if self.mask is None:
            self.code.builder.store(values, pointer, align=size)
        else:
            arguments = [values, pointer, INT32(size), self.mask]
            self.code.call(f"llvm.masked.store.{suffix}", VOID, arguments)

    def within_row(self, values: Any) -> Any:
        return values if self.mask is None else self.code.builder.select(self.mask, values, ZEROS)


def for_each_chunk(code: Writer, width: Int, write_body: Callable[[Chunk], None]) -> None:
    rest = width & (LANES - 1)
    with code.counting(width - rest, step=LANES) as start:
        write_body(Chunk(code, start))
    with code.when(rest > 0):
        lanes = ir.VectorType(INT32, LANES)(list(range(LANES)))
        limit = spread(code, code.builder.trunc(rest.value, INT32))
        write_body(Chunk(code, width - rest, code.builder.icmp_signed("<", lanes, limit)))


def has_nonzero(code: Writer, values: Any) -> Int:
    """A NaN counts."""
    flags = code.builder.fcmp_unordered("!=", values, ZEROS)
    bits = code.builder.bitcast(flags, ir.IntType(LANES))
    return Int(code, code.builder.zext(bits, INT64)).differs(0)


def prefetch(code: Writer, rows: Sequence[tuple[Int, Int]], width: Int) -> None:
    """Ask for rows, each an address and a size in bytes, ahead of their use. This never faults.

    `width` is that of the widest, in entries.
    """

    def ask_for(address: Int) -> None:
        to_read, into_second_level, as_data = INT32(0), INT32(2), INT32(1)
        arguments = [code.pointer(address, BIT), to_read, into_second_level, as_data]
        code.call("llvm.prefetch.p0", VOID, arguments)

    for address, size in rows:
        ask_for(address)
        ask_for(address + (size - 1))
    with code.when(width * FLOAT_SIZE > _CACHE_LINE):  # else a loop would cost a tenth of the time
        for address, size in rows:
            with code.counting(size, _CACHE_LINE, _CACHE_LINE) as offset:
                ask_for(address + offset)
