"""The kernels themselves, on NumPy arrays."""

import multiprocessing

import numpy as np
import pytest

from support import raw_kernels
from support.raw_kernels import random_tables, rowwise_momentum, update_arguments, updated
from talweg.kernels import buffers, library
from talweg.kernels.buffers import buffer_of

pytestmark = [
    pytest.mark.once,
    pytest.mark.stack,
    pytest.mark.skipif(not raw_kernels.HAS_KERNELS, reason="a stack without the extra `fast`"),
]


def busy_tables(count):
    """Enough work for many threads, and sums that depend on their order."""
    generator = np.random.default_rng(0)
    tables = random_tables(generator, [33] * count, 30_000)
    return [(ids, generator.normal(size=v.shape).astype("float32"), c) for ids, v, c in tables]


def test_every_width_against_numpy():
    raw_kernels.check_all_widths()


@pytest.mark.parametrize("count", [1, 3])
def test_the_number_of_threads_changes_no_bit(count):
    tables = busy_tables(count)
    alone = updated(tables, threads=1)
    for threads in (2, 7, 1000):
        assert all(map(np.array_equal, updated(tables, threads), alone))


FAULTS = {
    "float64 values": (4, {"dtype": 0}),
    "float ids": (3, {"dtype": buffers.DTYPE_CODES["float32"]}),
    "fewer values than ids": (4, {"rows": 9}),
    "narrow values": (4, {"width": 4}),
    "values that run backwards": (4, {"stride": -5}),
    "a short slot": (-2, {"rows": 0}),
    "a narrow slot": (-2, {"width": 4, "stride": 4}),
    "a slot with gaps": (-2, {"stride": 6}),
    "an integer slot": (-1, {"dtype": buffers.DTYPE_CODES["int32"]}),
    "no numbers": (1, {"rows": 0}),
    "too few constants": (2, {"width": 1, "stride": 1}),
    "too few settings": (0, {"rows": 4}),
}


@pytest.mark.parametrize(("place", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_buffer_that_does_not_fit_is_refused_before_any_write(place, fault):
    arrays = update_arguments(random_tables(np.random.default_rng(0), [5, 5], 10), threads=1)
    before, described = [array.copy() for array in arrays], list(map(buffer_of, arrays))
    kernel = library.kernel_for(rowwise_momentum().program)
    for faulty in (described[:-1], described[:3], []):
        with pytest.raises(ValueError, match="do not fit"):
            kernel.run(faulty)
    described[place] = described[place]._replace(**fault)
    with pytest.raises(ValueError, match="do not fit"):
        kernel.run(described)
    assert all(map(np.array_equal, arrays, before))


def test_memory_with_gaps_is_refused():
    with pytest.raises(ValueError, match=r"contiguous.*strides=\(4, 12\)"):
        buffer_of(np.zeros((2, 3), "float32").T)


@pytest.mark.filterwarnings("ignore:.*fork:RuntimeWarning", "ignore:.*fork:DeprecationWarning")
def test_a_forked_process_runs_kernels_on_threads():
    tables = busy_tables(2)
    expected = updated(tables, threads=4)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_child = pool.apply_async(updated, (tables, 4)).get(timeout=60)
    assert all(map(np.array_equal, in_child, expected))


def test_the_cache_is_used_and_a_damaged_file_is_not(tmp_path, monkeypatch):
    from talweg.kernels import compiler

    monkeypatch.setenv("TALWEG_CACHE_DIR", str(tmp_path / "new"))
    compilations, compiled = [], compiler._compiled
    monkeypatch.setattr(compiler, "_compiled", lambda *x: compilations.append(x) or compiled(*x))

    def compilations_after_a_new_start():
        monkeypatch.setattr(library, "_kernels", {})
        raw_kernels.merged(random_tables(np.random.default_rng(0), [3], 5), threads=1)
        return len(compilations)

    assert [compilations_after_a_new_start() for _ in range(2)] == [1, 1]
    (file,) = (tmp_path / "new").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [compilations_after_a_new_start() for _ in range(2)] == [2, 2]
    monkeypatch.setenv("TALWEG_CACHE_DIR", str(file / "no folder"))
    assert compilations_after_a_new_start() == 3


@pytest.mark.parametrize(("name", "value"), [("NUM_THREADS", "0"), ("HUGE_PAGES", "yes")])
def test_a_bad_environment_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"TALWEG_{name}", value)
    with pytest.raises(ValueError, match=f"TALWEG_{name}.*{value}"):
        library.thread_count(), library.wants_huge_pages()
