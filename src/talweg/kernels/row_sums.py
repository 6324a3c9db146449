"""The inner loop of `store.formats.hashing`, which NumPy needs three passes for."""

from typing import Any

from talweg.kernels.writer import Integers, Writer

ENTRY = "hash_rows"
"""From the addresses of the words, the keys and the hashes, and the numbers of rows and columns."""


def write_row_sums(module: Any) -> None:
    code = Writer(module, ENTRY, 5)
    words, keys, hashes = map(Integers, code.arguments[:3])
    rows, columns = code.arguments[3:]
    with code.counting(rows) as row:
        total = code.cell(0)
        with code.counting(columns) as column:
            word = words[row * columns + column]
            total.set(total.get() + word * keys[column] + (word >> 32) * keys[columns + column])
        hashes[row] = total.get()
    code.finish(0)
