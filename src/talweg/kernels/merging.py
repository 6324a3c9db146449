"""The code that finds a batch's distinct rows by hashing, and sums the gradients of each."""

from dataclasses import dataclass

from talweg.kernels.buffers import DTYPE_CODES, Buffer
from talweg.kernels.vectors import FLOAT_SIZE, LANES, Chunk, for_each_chunk, has_nonzero
from talweg.kernels.writer import INT32, Int, Integers, Writer

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # Knuth's multiplier, as a signed integer
_BUCKETS_AN_ID = 4
_END = -1


def row_address(buffer: Buffer[Int], row: Int | int, item_size: int = FLOAT_SIZE) -> Int:
    return buffer.address + buffer.stride * row * item_size


@dataclass(frozen=True)
class Merger:
    """One thread's scratch memory. The places of a row's ids form a chain, in the batch's order.

    Attributes:
        buckets: The hash table, of indices into `rows`, `first` and `last`.
        following: For each place in the batch, the next one with the same id.
        sums: The address of one row of floats.
    """

    code: Writer
    buckets: Integers
    rows: Integers
    first: Integers
    last: Integers
    following: Integers
    sums: Int

    @classmethod
    def allocate(cls, code: Writer, most_ids: Int, widest: Int) -> "Merger":
        def integers(count: Int) -> Integers:
            return Integers(code.allocate((count + 1) * 4), INT32)

        buckets, sums = integers(most_ids * _BUCKETS_AN_ID), (widest + LANES) * FLOAT_SIZE
        rows, first, last, following = (integers(most_ids) for _ in range(4))
        return cls(code, buckets, rows, first, last, following, code.allocate(sums))

    def addresses(self) -> list[Int]:
        arrays = self.buckets, self.rows, self.first, self.last, self.following
        return [*(array.address for array in arrays), self.sums]

    def find_rows(self, ids: Buffer[Int], row_count: Int, part: Int, parts: Int) -> Int:
        """Count and list those that fall to `part`. An id outside the table falls to none."""
        code, size, found = self.code, ids.rows * _BUCKETS_AN_ID, self.code.cell(0)
        code.call_with_integers("memset", self.buckets.address, _END, size * 4)
        with code.counting(ids.rows) as place:
            row = self._id_at(ids, place)
            hashed = (row * _GOLDEN_RATIO) >> 32
            is_ours = (((hashed & 0xFFFF) * parts) >> 16).equals(part)
            with code.when((row >= 0) & (row < row_count) & is_ours):
                bucket = self._bucket_for(row, (hashed * size) >> 32, size)
                index = self.buckets[bucket]
                self.following[place] = _END
                with code.when(index.differs(_END)):
                    self.following[self.last[index]] = place
                    self.last[index] = place
                with code.when(index.equals(_END)):
                    new = self.buckets[bucket] = found.get()
                    self.rows[new], self.first[new], self.last[new] = row, place, place
                    found.set(new + 1)
        return found.get()

    def _id_at(self, ids: Buffer[Int], place: Int) -> Int:
        row, is_wide = self.code.cell(0), ids.dtype.equals(DTYPE_CODES["int64"])
        with self.code.when(is_wide):
            row.set(Integers(ids.address)[place])
        with self.code.when(~is_wide):
            row.set(Integers(ids.address, INT32)[place])
        return row.get()

    def _bucket_for(self, row: Int, start: Int, size: Int) -> Int:
        """The row's own, or else a free one. Most are free, so the search ends."""
        code, bucket = self.code, self.code.cell(start)

        def is_taken() -> Int:
            index, by_another = self.buckets[bucket.get()], code.cell(start < 0)
            with code.when(index.differs(_END)):
                by_another.set(self.rows[index].differs(row))
            return by_another.get()

        with code.as_long_as(is_taken):
            bucket.set(code.select(bucket.get() + 1 < size, bucket.get() + 1, 0))
        return bucket.get()

    def gradient_of(self, index: Int, values: Buffer[Int]) -> tuple[Int, Int]:
        """The address of a listed row's summed gradient, and whether that is not all zero."""
        code, builder = self.code, self.code.builder
        total = code.cell(row_address(values, self.first[index]))
        place = code.cell(self.following[self.first[index]])
        with code.as_long_as(lambda: place.get().differs(_END)):
            before, term = total.get(), row_address(values, place.get())

            def add(chunk: Chunk) -> None:
                chunk.whole().store(self.sums, builder.fadd(chunk.load(before), chunk.load(term)))

            for_each_chunk(code, values.width, add)
            total.set(self.sums)
            place.set(self.following[place.get()])
        is_touched = code.cell(index < 0)

        def look(chunk: Chunk) -> None:
            is_touched.set(is_touched.get() | has_nonzero(code, chunk.load(total.get())))

        for_each_chunk(code, values.width, look)
        return total.get(), is_touched.get()
