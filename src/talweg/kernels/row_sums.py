"""The inner loop of `store.formats.hashing`, which NumPy needs three passes for."""

from typing import Any

from llvmlite import ir

from talweg.kernels.writer import INT64, Int, Integers, Writer

ENTRY = "hash_rows"
"""From the addresses of the words, the keys and the hashes, and the numbers of rows and columns."""

_LANES = 4
_VECTOR = ir.VectorType(INT64, _LANES)


def write_row_sums(module: Any) -> None:
    code = Writer(module, ENTRY, 5)
    words, keys, hashes = map(Integers, code.arguments[:3])
    rows, columns = code.arguments[3:]
    in_vectors, build = columns - columns % _LANES, code.builder
    sums = code.local(_VECTOR)

    def vector(array: Integers, index: Int) -> Any:
        return build.load(code.pointer(array.address + index * 8, _VECTOR), align=8)

    with code.counting(rows) as row:
        build.store(_VECTOR([0] * _LANES), sums)
        with code.counting(in_vectors, step=_LANES) as column:
            some = vector(words, row * columns + column)
            lower = build.mul(some, vector(keys, column))
            upper = build.lshr(some, _VECTOR([32] * _LANES))
            upper = build.mul(upper, vector(keys, columns + column))
            build.store(build.add(build.load(sums), build.add(lower, upper)), sums)
        reduced = code.call(f"llvm.vector.reduce.add.v{_LANES}i64", INT64, [build.load(sums)])
        total = code.cell(Int(code, reduced))
        with code.counting(columns - in_vectors) as rest:
            word = words[row * columns + (column := in_vectors + rest)]
            total.set(total.get() + word * keys[column] + (word >> 32) * keys[columns + column])
        hashes[row] = total.get()
    code.finish(0)
