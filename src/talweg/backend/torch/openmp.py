"""Lending torch's own threads to a kernel.

After each of torch's operations, they spin for milliseconds in wait for the next. A thread that a
kernel starts would have to share its core with one of them.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

_PROCESS = os.getpid()


def team_of(threads: int) -> int:
    """The address of `GOMP_parallel`, if torch has just so many threads to lend; or else 0."""
    is_forked = os.getpid() != _PROCESS  # OpenMP would wait for threads that were left behind
    return 0 if is_forked or threads != torch.get_num_threads() else _parallel_function()


@cache
def _parallel_function() -> int:
    """That of the very library which torch uses, as a process may have several."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):  # not Linux, or built without OpenMP
        return 0
