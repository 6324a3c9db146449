"""The kernel that finds, counts and admits a batch's keys, in one thread; see `places`.

Its buffers are all int32: the settings, the keys, and in place the rows that it finds for them,
the directory and the tallies.
"""

from dataclasses import dataclass
from typing import Any

from talweg.kernels import places
from talweg.kernels.buffers import Status
from talweg.kernels.entry import ENTRY, require
from talweg.kernels.places import BUCKET, COUNT, FIELDS, HIGH, LOW, SEEN, TURN
from talweg.kernels.tasks import Call, is_matrix
from talweg.kernels.vectors import prefetch
from talweg.kernels.writer import INT32, Int, Integers, Writer

_BUFFERS = 5
_KEYS_AHEAD = 8
_PLACE_SIZE = len(FIELDS) * 4
_WORD = 2**32 - 1
_NONE, _PADDING = -1, -2


def _mixed(x: Int) -> Int:
    x &= _WORD
    for shift, factor in zip((16, 15), places.MIX_FACTORS, strict=True):
        x = ((x ^ (x >> shift)) * factor) & _WORD
    return x ^ (x >> 16)


@dataclass(frozen=True)
class _Directory:
    code: Writer
    address: Int
    bucket_count: Int
    settings: Integers
    now: Int

    def fields(self, place: Int) -> Integers:
        return Integers(self.address + place * _PLACE_SIZE, INT32)

    def starts(self, key: Integers) -> tuple[Int, Int]:
        """The first place of each of the key's buckets."""
        hashed = _mixed(key[LOW] ^ _mixed(key[HIGH] + places.MIX_OFFSET))
        first = (hashed >> 2) % self.bucket_count
        gap = (_mixed(hashed + places.MIX_OFFSET) >> 2) % self.code.larger(self.bucket_count - 1, 1)
        second = first + gap + 1
        second -= self.code.select(second < self.bucket_count, 0, self.bucket_count)
        return first * BUCKET, second * BUCKET

    def find(self, key: Integers, starts: tuple[Int, Int]) -> Int:
        found, whole = self.code.cell(_NONE), Integers(key.address)[0]
        for start in starts:
            with self.code.when(found.get() < 0):
                for place in (start + lane for lane in range(BUCKET)):
                    fields = self.fields(place)
                    is_own = Integers(fields.address)[0].equals(whole) & fields[SEEN].differs(0)
                    found.set(self.code.select(is_own, place, found.get()))
        return found.get()

    def _room(self, start: Int) -> tuple[Int, Int]:
        """A bucket's worth, and the place in it to take."""
        code = self.code
        worth, oldest, choice = code.cell(0), code.cell(0), code.cell(_NONE)
        with code.counting(code.smaller(self.settings[places.CAPACITY] - start, BUCKET)) as lane:
            fields = self.fields(start + lane)
            age = code.select(fields[COUNT] > 0, 0, (self.now - fields[SEEN]) & (TURN - 1))
            age = code.select(fields[SEEN].equals(0), TURN, age)
            gain = code.select(age.equals(TURN), places.EMPTY_WORTH, code.smaller(age, 1))
            worth.set(worth.get() + gain)
            choice.set(code.select(age > oldest.get(), start + lane, choice.get()))
            oldest.set(code.larger(age, oldest.get()))
        return worth.get(), choice.get()

    def take(self, key: Integers, starts: tuple[Int, Int]) -> Int:
        (worth, first), (other_worth, second) = map(self._room, starts)
        place = self.code.select(other_worth > worth, second, first)
        with self.code.when(place >= 0):
            fields = self.fields(place)
            fields[LOW], fields[HIGH], fields[COUNT] = key[LOW], key[HIGH], 0
        return place

    def count(self, place: Int) -> None:
        code = self.code
        with code.when(place >= 0):
            fields = self.fields(place)
            old = fields[COUNT]
            seen = code.smaller(code.larger(old, old * -1) + 1, TURN)
            is_admitted = (old > 0) | (seen >= self.settings[places.ADMIT_AFTER])
            fields[COUNT], fields[SEEN] = code.select(is_admitted, seen, seen * -1), self.now


def write_admission(module: Any) -> None:
    code = Writer(module, ENTRY, 3)
    require(code, code.arguments[1].equals(_BUFFERS))
    call = Call(code.arguments[0], code.integer(0), 0)
    settings_buffer, keys, rows, held, tallies_buffer = map(call.buffer, range(_BUFFERS))
    require(code, is_matrix(settings_buffer, "int32", len(places.SETTINGS), 1))
    require(code, is_matrix(keys, "int32", keys.rows, 2) & is_matrix(rows, "int32", keys.rows, 1))
    require(code, is_matrix(held, "int32", held.rows, len(FIELDS)))
    require(code, is_matrix(tallies_buffer, "int32", len(places.TALLIES), 2))
    require(code, (held.rows > 0) & (held.rows % BUCKET).equals(0))
    settings, tallies = (Integers(x.address, INT32) for x in (settings_buffer, tallies_buffer))
    require(code, settings[places.CAPACITY] > held.rows - BUCKET)
    now = tallies[places.STEPS * 2] + 1
    directory = _Directory(code, held.address, held.rows // BUCKET, settings, now)
    batch = _Batch(directory, keys.address, keys.rows, Integers(rows.address, INT32))
    batch.count_known()
    refused = batch.place_others()
    batch.turn_places_into_rows()
    for tally, more in ((places.STEPS, 1), (places.REFUSED, refused)):
        total = tallies[tally * 2] + more
        tallies[tally * 2] = total % TURN
        tallies[tally * 2 + 1] += total // TURN
    code.finish(Status.DONE.value)


@dataclass(frozen=True)
class _Batch:
    """`found` has each key's place, and in the end its row."""

    directory: _Directory
    address: Int
    size: Int
    found: Integers

    def _key(self, position: Int) -> Integers:
        return Integers(self.address + position * 8, INT32)

    def count_known(self) -> None:
        directory, code, settings = self.directory, self.directory.code, self.directory.settings
        upcoming = code.local_integers(_KEYS_AHEAD * 2)
        with code.counting(self.size, start=-_KEYS_AHEAD) as position:
            turn = (position & (_KEYS_AHEAD - 1)) * 2
            with code.when(position >= 0):
                key = self._key(position)
                is_padding = (
                    settings[places.HAS_PADDING].differs(0)
                    & key[LOW].equals(settings[places.PADDING_LOW])
                    & key[HIGH].equals(settings[places.PADDING_HIGH])
                )
                self.found[position] = _PADDING
                with code.when(~is_padding):
                    self.found[position] = directory.find(key, (upcoming[turn], upcoming[turn + 1]))
                    directory.count(self.found[position])
            with code.when(position + _KEYS_AHEAD < self.size):
                starts = directory.starts(self._key(position + _KEYS_AHEAD))
                upcoming[turn], upcoming[turn + 1] = starts
                size = code.integer(BUCKET * _PLACE_SIZE)
                spans = [(directory.fields(start).address, size) for start in starts]
                prefetch(code, spans, size // 4)

    def place_others(self) -> Int:
        """Returns how many found no room."""
        directory, code = self.directory, self.directory.code
        refused = code.cell(0)
        with code.counting(self.size) as position, code.when(self.found[position].equals(_NONE)):
            starts = directory.starts(key := self._key(position))
            place = code.cell(directory.find(key, starts))  # it may have come earlier in the batch
            with code.when(place.get() < 0):
                place.set(directory.take(key, starts))
            directory.count(place.get())
            self.found[position] = place.get()
            refused.set(refused.get() + code.select(place.get() < 0, 1, 0))
        return refused.get()

    def turn_places_into_rows(self) -> None:
        code, capacity = self.directory.code, self.directory.settings[places.CAPACITY]
        with code.counting(self.size) as position:
            place = self.found[position]
            is_admitted = (place >= 0) & (self.directory.fields(code.larger(place, 0))[COUNT] > 0)
            shared = code.select(place.equals(_PADDING), places.PADDING_ROW, places.FALL_BACK_ROW)
            self.found[position] = code.select(is_admitted, place, capacity + shared)
