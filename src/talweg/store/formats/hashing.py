"""A 64-bit hash of each row of an array, at close to the speed of memory.

It is the sum of the row's 32-bit words, each times a random 64-bit key: Lemire and Kaser's
multilinear family. A changed row keeps its hash with a chance of about 2^-63. The worst case, in
which only signs change, is 2^-32.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from talweg.kernels import library
from talweg.store.formats.pieces import AnyArray, Array, bytes_of, pieces_of
from talweg.store.threads import side_by_side

_SMALLEST_BY_ROWS = 4096
_ROWS_AT_ONCE = 2**20
_WIDEST_ROW = _BLOCK = 2**20  # bytes; a block stays in the cache between its two passes
_SMALLEST_FOR_KERNEL = 2**23  # bytes, also for each thread


def has_rows(array: AnyArray) -> bool:
    """If not, it counts as one row."""
    if array.nbytes < _SMALLEST_BY_ROWS or array.dtype.hasobject or not array.ndim:
        return False
    return 1 < array.nbytes // len(array) <= _WIDEST_ROW


def hash_count(array: AnyArray) -> int:
    return len(array) if has_rows(array) else 1


def row_hashes(array: AnyArray) -> Array:
    hashes = np.empty(hash_count(array), "uint64")
    for span, some in hashes_in_pieces(array):
        hashes[span] = some
    return hashes


def _hash_into(array: Array, hashes: Array) -> Array:
    rows = bytes_of(array).reshape(len(array), -1)
    hash_rows: Any = _hash_rows
    if _suits_kernel(rows) and (kernel := library.row_sums_kernel()):
        hash_rows = partial(_hash_rows_by_kernel, kernel)
    threads = min(library.thread_count(), array.nbytes // _SMALLEST_FOR_KERNEL)
    if threads < 2:
        hash_rows(rows, hashes)
    else:
        shares = zip(*(np.array_split(x, threads) for x in (rows, hashes)), strict=True)
        side_by_side((partial(hash_rows, *share) for share in shares), threads)
    return hashes


def hashes_in_pieces(array: AnyArray) -> Iterator[tuple[slice, Array]]:
    """`row_hashes`, of which only a part is in memory at a time."""
    if not has_rows(array):
        yield slice(1), _one_hash(array)
        return
    pieces = pieces_of(array)
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:  # so the threads get long shares
        spans = (
            slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(array), _ROWS_AT_ONCE)
        )
        pieces = ((span, array[span]) for span in spans)
    for span, piece in pieces:
        yield span, _hash_into(piece, np.empty(len(piece), "uint64"))


def digest_of(array: AnyArray) -> str:
    return digest_of_hashes(hashes for _, hashes in hashes_in_pieces(array))


def digest_of_hashes(pieces: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for hashes in pieces:
        digest.update(hashes.data)
    return digest.hexdigest()[:32]


def _one_hash(array: AnyArray) -> Array:
    digest = hashlib.sha256()
    if array.dtype.hasobject:
        digest.update(repr(np.asarray(array).tolist()).encode())
    else:
        for _, piece in pieces_of(array):
            digest.update(bytes_of(piece).data)
    return np.frombuffer(digest.digest()[:8], "uint64")


@lru_cache(16)
def _keys(count: int) -> Array:
    """The same in every process. They are odd, so a change to a single word always shows."""
    random = np.frombuffer(hashlib.shake_128(b"talweg").digest(8 * count), "<u8")
    return np.asarray(random | np.uint64(1))


def _hash_rows(rows: Array, hashes: Array) -> None:
    width = rows.shape[1]
    word_size = next(size for size in (8, 4, 2, 1) if width % size == 0)
    words, count, step = rows.view(f"<u{word_size}"), width // word_size, _BLOCK // width
    keys = _keys(2 * count)
    upper = np.empty((min(step, len(rows)), count), "uint64")
    for start in range(0, len(rows), step):
        block, sums = words[start : start + step], hashes[start : start + step]
        np.einsum("ij,j->i", block, keys[:count], out=sums)
        if word_size == 8:  # quicker than widening each half, and the same family
            np.right_shift(block, np.uint64(32), out=upper[: len(block)])
            sums += np.einsum("ij,j->i", upper[: len(block)], keys[count:])


def _suits_kernel(rows: Array) -> bool:
    is_in_words = rows.shape[1] % 8 == 0 and rows.ctypes.data % 8 == 0
    return is_in_words and rows.nbytes >= _SMALLEST_FOR_KERNEL


def _hash_rows_by_kernel(kernel: Any, rows: Array, hashes: Array) -> None:
    """The same numbers. Both arrays are contiguous, as `row_hashes` has made them."""
    count = rows.shape[1] // 8
    keys = _keys(2 * count)
    kernel(rows.ctypes.data, keys.ctypes.data, hashes.ctypes.data, len(rows), count)
