"""Going over a row of floats several at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from talweg.kernels.writer import BIT, FLOAT, INT32, INT64, VOID, Int, Writer

LANES = 8
"""The same on every machine, so that a row's sum is too."""

VECTOR = ir.VectorType(FLOAT, LANES)
ZEROS = VECTOR([0.0] * LANES)
FLOAT_SIZE = 4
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

    def _pointer(self, row: Int) -> Any:
        return self.code.pointer(row + self.start * FLOAT_SIZE, VECTOR)

    def whole(self) -> "Chunk":
        """For a scratch row, which has room to spare."""
        return Chunk(self.code, self.start)

    def load(self, row: Int) -> Any:
        """The lanes beyond the row are 0, and their memory is not touched."""
        if self.mask is None:
            return self.code.builder.load(self._pointer(row), align=FLOAT_SIZE)
        arguments = [self._pointer(row), INT32(FLOAT_SIZE), self.mask, ZEROS]
        return self.code.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, arguments)

    def store(self, row: Int, values: Any) -> None:
        if self.mask is None:
            self.code.builder.store(values, self._pointer(row), align=FLOAT_SIZE)
        else:
            arguments = [values, self._pointer(row), INT32(FLOAT_SIZE), self.mask]
            self.code.call(f"llvm.masked.store.v{LANES}f32.p0", VOID, arguments)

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


def prefetch(code: Writer, address: Int, floats: Int) -> None:
    """Ask for a row ahead of its use. This never faults, whatever the address."""
    first_line = address & -_CACHE_LINE
    with code.counting(address - first_line + floats * FLOAT_SIZE, step=_CACHE_LINE) as offset:
        to_read, to_keep_close, as_data = INT32(0), INT32(3), INT32(1)
        pointer = code.pointer(first_line + offset, BIT)
        code.call("llvm.prefetch.p0", VOID, [pointer, to_read, to_keep_close, as_data])
