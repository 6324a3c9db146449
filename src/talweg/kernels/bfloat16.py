"""Reading rows of bfloat16, and rounding to it with the noise of `engine.state.rounding`."""

from typing import Any

from llvmlite import ir

from talweg.kernels.program import NOISE_FACTORS, NOISE_STRIDE
from talweg.kernels.vectors import HALVES, LANES, VECTOR, Chunk, spread
from talweg.kernels.writer import INT32, Int

_HALF = HALVES.element
_WORDS = ir.VectorType(INT32, LANES)
_SIXTEEN = _WORDS([16] * LANES)


def load(chunk: Chunk, row: Int) -> Any:
    """As float32, of which a bfloat16 is the upper half."""
    builder = chunk.code.builder
    bits = builder.zext(chunk.load(row, HALVES), _WORDS)
    return builder.bitcast(builder.shl(bits, _SIXTEEN), VECTOR)


def _like(x: Any, number: int) -> Any:
    signed = (number + 2**15) % 2**16 - 2**15
    return HALVES([signed] * LANES) if x.type == HALVES else _HALF(signed)


def _mixed(builder: Any, x: Any) -> Any:
    for factor, shift in zip(NOISE_FACTORS, (8, 7), strict=True):
        x = builder.mul(x, _like(x, factor))
        x = builder.xor(x, builder.lshr(x, _like(x, shift)))
    return x


class RowRounding:
    """Creating it writes the code for the part of the noise that a whole row shares."""

    def __init__(self, seed: Any, row: Int) -> None:
        builder = row.code.builder
        of_step = _mixed(builder, builder.fptoui(seed, _HALF))
        of_row = _mixed(builder, builder.add(builder.trunc(row.value, _HALF), of_step))
        self._of_row = spread(row.code, of_row)

    def rounded(self, chunk: Chunk, values: Any, slot: int) -> Any:
        """Their bits. LLVM computes a chunk's hash once, however many columns ask for it."""
        code, builder = chunk.code, chunk.code.builder
        start = spread(code, builder.trunc(chunk.start.value, _HALF))
        of_entries = _mixed(builder, builder.add(start, HALVES(list(range(LANES)))))
        noise = _mixed(builder, builder.add(self._of_row, of_entries))
        noise = builder.zext(builder.add(noise, _like(noise, slot * NOISE_STRIDE)), _WORDS)
        # The carry could turn a NaN into a number. It cannot reach an infinity's upper half.
        noise = builder.select(builder.fcmp_ordered("ord", values, values), noise, _WORDS(None))
        bits = builder.add(builder.bitcast(values, _WORDS), noise)
        return builder.trunc(builder.lshr(bits, _SIXTEEN), HALVES)
