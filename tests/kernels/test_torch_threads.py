"""On torch, kernels run on torch's own threads."""

import ctypes
import multiprocessing
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support import raw_kernels

pytestmark = [
    pytest.mark.backend("torch"),
    pytest.mark.cpu,
    pytest.mark.stack,
    pytest.mark.skipif(not raw_kernels.HAS_KERNELS, reason="a stack without the extra `fast`"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch lends its threads"),
]
PARALLEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


@pytest.fixture
def teams(monkeypatch):
    """torch has three threads. The list gets the size of each team that a kernel runs on."""
    import torch

    from talweg.backend.torch import openmp

    real, sizes, before = PARALLEL(openmp._parallel_function()), [], torch.get_num_threads()
    assert real, "torch's library has no `GOMP_parallel`"
    spy = PARALLEL(lambda *arguments: sizes.append(arguments[2]) or real(*arguments))
    address = ctypes.cast(spy, ctypes.c_void_p).value
    monkeypatch.setattr(openmp, "_parallel_function", lambda: address)
    torch.set_num_threads(3)
    yield sizes
    torch.set_num_threads(before)


def updated_by_torch(id_count=30_000):
    import torch

    from talweg.backend import kernels
    from talweg.backend.row_kernels import RowJob

    ((ids, values, columns),) = tables(id_count)
    traced = raw_kernels.rowwise_momentum()
    variables = [SimpleNamespace(value=torch.from_numpy(x), shape=x.shape) for x in columns]
    job = RowJob(traced.program, np.array([traced.constants], "float32"), [variables])
    gradient = torch.from_numpy(ids), torch.from_numpy(values)
    kernels.update(job, [gradient], [torch.full((), raw_kernels.RATE)], are_merged=False)
    return columns


def tables(id_count=30_000):
    """Their sums depend on the order."""
    generator = np.random.default_rng(0)
    ((ids, values, columns),) = raw_kernels.random_tables(generator, [33], id_count)
    return [(ids, generator.normal(size=values.shape).astype("float32"), columns)]


def test_the_whole_team_gives_the_bits_of_one_thread(teams):
    assert all(map(np.array_equal, updated_by_torch(), raw_kernels.updated(tables(), threads=1)))
    assert teams == [3]


def test_little_work_and_another_number_of_threads_leave_the_team_alone(teams, monkeypatch):
    updated_by_torch(id_count=10)
    monkeypatch.setenv("TALWEG_NUM_THREADS", "2")
    updated_by_torch()
    assert not teams


@pytest.mark.filterwarnings("ignore:.*fork:RuntimeWarning", "ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parent_s_team(teams):
    expected = updated_by_torch()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_child = pool.apply_async(updated_by_torch).get(timeout=60)
    assert all(map(np.array_equal, in_child, expected))
