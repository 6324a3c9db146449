"""Running a kernel's worker on several threads, which take its tasks in turn.

Unless the caller lends its OpenMP threads, threads are started for each call and joined within it,
so a `fork` finds none.
"""

from typing import Any, NamedTuple

from talweg.kernels.writer import INT32, INT64, Int, Integers, Writer

_MOST_THREADS = 64
_WORK_A_THREAD = 2**16  # floats; less does not repay starting one


class Threads(NamedTuple):
    """What the caller allows.

    Attributes:
        openmp: The address of `GOMP_parallel`, if the caller lends `most` threads; or else 0.
    """

    most: Int
    openmp: Int

    def wanted_for(self, work: Int) -> Int:
        code = work.code
        allowed = code.smaller(code.larger(self.most, 1), _MOST_THREADS)
        return code.smaller(allowed, work // _WORK_A_THREAD + 1)

    def run(self, worker: Any, shared: Integers, wanted: Int) -> None:
        """Each thread calls the worker with the address of `shared`."""
        code = wanted.code
        is_on_team = self.openmp.differs(0) & (wanted > 1)
        with code.when(is_on_team):  # all of it, as OpenMP would end the threads that are left out
            arguments = code.address_of(worker), shared.address, self.most, code.integer(0)
            code.call_address(self.openmp, *arguments)
        with code.when(~is_on_team):
            _run_on_new_threads(code, worker, shared, wanted)


def take_task(counter: Int) -> Int:
    """The number of a task that no other thread gets. `counter` is an address."""
    code = counter.code
    pointer = code.pointer(counter, INT64)
    return Int(code, code.builder.atomic_rmw("add", pointer, INT64(1), "monotonic"))


def _run_on_new_threads(code: Writer, worker: Any, shared: Integers, count: Int) -> None:
    """The caller is one of them. If another cannot be started, the rest do its share."""
    threads, started = code.local_integers(_MOST_THREADS), code.cell(0)
    with code.counting(count - 1):
        arguments = threads.address + started.get() * 8, 0, code.address_of(worker), shared.address
        error = code.call_with_integers("pthread_create", *arguments, result=INT32)
        started.set(started.get() + code.select(error.equals(0), 1, 0))
    code.call_with_integers(worker.name, shared.address)
    with code.counting(started.get()) as place:
        code.call_with_integers("pthread_join", threads[place], 0, result=INT32)
