"""When a kernel moves tables onto huge pages, by a clock that the tests turn."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from support.raw_kernels import HAS_KERNELS, rowwise_momentum, update_arguments
from talweg.kernels import buffers, library
from talweg.kernels.buffers import buffer_of

pytestmark = [
    pytest.mark.once,
    pytest.mark.stack,
    pytest.mark.skipif(not HAS_KERNELS, reason="a stack without the extra `fast`"),
]

PAGE, MILLISECOND, COLLAPSE = 2**21, 10**6, 25
_WITH_TWO, _WITH_THREE = (ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * n) for n in (2, 3))


class System:
    """Stands in for `clock_gettime` and `madvise`. Times are in nanoseconds."""

    def __init__(self):
        self.functions = {
            "clock_gettime": _WITH_TWO(self._clock_gettime),
            "madvise": _WITH_THREE(self._madvise),
        }
        self.kernels = []
        self.reset()

    def reset(self):
        self.now, self.time_moving, self.moved = 10**12, 0, []
        self.cost_of_page = lambda: MILLISECOND

    def _clock_gettime(self, clock, address):
        (ctypes.c_int64 * 2).from_address(address)[:] = divmod(self.now, 10**9)
        return 0

    def _madvise(self, address, length, advice):
        if advice == COLLAPSE:
            cost = self.cost_of_page() * length // PAGE
            self.now, self.time_moving = self.now + cost, self.time_moving + cost
            self.moved += range(address, address + length, PAGE)
        return 0


def kernels_that_call(functions, cache):
    """Two copies of one kernel, with these functions in the place of the C library's."""
    from llvmlite import binding

    from talweg.kernels.writer import Writer

    for name, function in functions.items():
        binding.add_symbol(f"fake_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    call = Writer.call

    def call_a_fake(code, name, *rest):
        return call(code, f"fake_{name}" if name in functions else name, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TALWEG_CACHE_DIR", str(cache))
        patch.setattr(Writer, "call", call_a_fake)
        return [library.Kernel(rowwise_momentum().program) for _ in range(2)]


@pytest.fixture(scope="module")
def shared_system(tmp_path_factory):
    system = System()
    system.kernels = kernels_that_call(system.functions, tmp_path_factory.mktemp("kernels"))
    return system


@pytest.fixture
def system(shared_system):
    from talweg.kernels.huge_pages import SCHEDULE

    shared_system.reset()
    SCHEDULE[:] = [0] * len(SCHEDULE)
    yield shared_system
    SCHEDULE[:] = [0] * len(SCHEDULE)


class Table:
    """Its memory is never touched, except for one row. NumPy would mark its own as huge."""

    def __init__(self, rows=2**23, is_wanted=True):
        self.columns = [
            np.frombuffer(mmap.mmap(-1, rows * width * 4, mmap.MAP_PRIVATE), "f").reshape(rows, -1)
            for width in (2, 2, 1)
        ]
        gradient = np.zeros(1, "int32"), np.ones((1, 2), "float32")
        self._arrays = update_arguments([(*gradient, self.columns)], threads=1)
        self._arrays[0][buffers.HUGE_PAGES] = is_wanted
        self.buffers = list(map(buffer_of, self._arrays))

    def whole_pages(self):
        spans = [(column.ctypes.data, column.nbytes) for column in self.columns]
        return [
            page
            for start, size in spans
            for page in range(-(-start // PAGE) * PAGE, start + size - PAGE + 1, PAGE)
        ]


def run(system, tables, steps, step_time):
    """The largest share by which moving has lengthened the run, wherever that might have ended."""
    worst, before = 0, system.time_moving
    for step in range(1, steps + 1):
        for kernel, table in zip(system.kernels, tables, strict=False):
            kernel.run(table.buffers)
        system.now += step_time
        worst = max(worst, (system.time_moving - before) / (step * step_time))
    return worst


@pytest.mark.parametrize("step_time", [MILLISECOND // 2, 3 * MILLISECOND, 200 * MILLISECOND])
@pytest.mark.parametrize("page_time", [MILLISECOND // 10, 2 * MILLISECOND, 50 * MILLISECOND])
def test_no_run_gets_a_tenth_longer(system, step_time, page_time):
    system.cost_of_page = lambda: page_time
    assert 0 < run(system, [Table()], 5000, step_time) < 0.1


def test_all_kernels_share_one_budget(system):
    system.cost_of_page = lambda: 5 * MILLISECOND
    assert 0.04 < run(system, [Table(), Table()], 3000, 2 * MILLISECOND) < 1 / 19


def test_a_pause_earns_no_burst(system):
    table = Table()
    run(system, [table], 20, 3 * MILLISECOND)
    system.now += 3600 * 1000 * MILLISECOND
    run(system, [table], 5, 3 * MILLISECOND)
    assert len(system.moved) == 1


def test_a_long_run_moves_each_page_of_the_tables_and_later_looks_again(system):
    table = Table()
    run(system, [table], 2000, 3 * MILLISECOND)
    assert system.moved == table.whole_pages()
    run(system, [table], 4000, 3 * MILLISECOND)
    assert system.moved == 2 * table.whole_pages()


def test_new_tables_wait_for_their_own_first_second(system):
    first, second = Table(), Table()
    run(system, [first], 2000, 3 * MILLISECOND)
    assert run(system, [second], 300, 3 * MILLISECOND) == 0


def test_nothing_moves_if_it_is_not_wanted_or_there_is_no_whole_page(system):
    run(system, [Table(is_wanted=False), Table(rows=1000)], 100, 100 * MILLISECOND)
    assert not system.moved


def test_linux_takes_the_advice(system, tmp_path):
    """Whether it then finds free pages is not ours to test."""
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("This system has no transparent huge pages.")
    kernel = kernels_that_call({"clock_gettime": system.functions["clock_gettime"]}, tmp_path)[0]
    table = Table(rows=2**20)

    def is_marked_after(steps):
        for _ in range(steps):
            kernel.run(table.buffers)
            system.now += 50 * MILLISECOND
        smaps, page = Path("/proc/self/smaps").read_text(), table.whole_pages()[0]
        areas = re.findall(r"(?ms)^(\w+)-(\w+) .*?VmFlags:(.*?)$", smaps)
        return "hg" in next(f for a, b, f in areas if int(a, 16) <= page < int(b, 16)).split()

    assert not is_marked_after(18)
    assert is_marked_after(4)
