"""The kernels of this process. llvmlite is imported only once one is wanted."""

import ctypes
import hashlib
import os
import platform
import re
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from talweg.kernels.buffers import MESSAGES, Buffer, Status
from talweg.kernels.program import ADMIT, MEASURE, MERGE, Program, Purpose

if TYPE_CHECKING:
    from talweg.kernels.compiler import LoadedCode

_Function: TypeAlias = Callable[..., int]

_OLDEST_LLVMLITE = (0, 44)
_PROCESSORS = ("x86_64", "aarch64", "arm64")


@cache
def why_unavailable() -> str | None:
    """Why no kernel can run in this process. If there is no reason, `MERGE` and `MEASURE` can."""
    return why_not_installed() or failure()


@cache
def failure() -> str | None:
    """Why llvmlite does not work, although the extra `fast` is installed on a known system.

    This loads all the code that is the same for every rule, so none of it can fail in a step.
    """
    if why_not_installed():
        return None
    return why_load_fails(lambda: (kernel_for(MERGE), kernel_for(MEASURE), _load_xla_handler()))


@cache
def why_not_compiled(program: Purpose) -> str | None:
    """Why `kernel_for` fails for this program. One that has failed is not tried again."""
    return why_unavailable() or why_load_fails(partial(kernel_for, program))


def why_load_fails(load: Callable[[], object]) -> str | None:
    try:
        load()
    except Exception as error:  # a broken installation can raise anything
        summary = str(error).strip().partition("\n")[0]
        return f"a kernel cannot be compiled or loaded ({type(error).__name__}: {summary})"
    return None


def why_not_installed() -> str | None:
    """The reasons that can be found without importing llvmlite."""
    if os.name != "posix" or platform.machine() not in _PROCESSORS or sys.maxsize < 2**32:
        return "kernels need Linux or macOS on a 64-bit x86 or Arm processor"
    try:
        version = metadata.version("llvmlite")
    except metadata.PackageNotFoundError:
        return "talweg's extra `fast` is not installed"
    numbers = re.match(r"(\d+)\.(\d+)", str(version))  # a build from source may have none
    if numbers and tuple(map(int, numbers.groups())) < _OLDEST_LLVMLITE:
        return f"llvmlite {version} is older than talweg's extra `fast` asks for"
    return None


def thread_count(default: int = 0) -> int:
    """`TALWEG_NUM_THREADS`, or else the framework's own number, or else that of the cores."""
    if setting := os.environ.get("TALWEG_NUM_THREADS"):
        if not setting.isdecimal() or not 0 < int(setting) < 2**31:
            raise ValueError(f"TALWEG_NUM_THREADS must be 1 or more. Received: {setting!r}")
        return int(setting)
    has_affinity = hasattr(os, "sched_getaffinity")
    return default or (len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1)


def wants_huge_pages() -> bool:
    setting = os.environ.get("TALWEG_HUGE_PAGES") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"TALWEG_HUGE_PAGES must be 0 or 1. Received: {setting!r}")
    return setting == "1" and _allows_huge_pages()


@cache
def _allows_huge_pages() -> bool:
    """Linux would move the tables even where its administrator has said "never"."""
    policy = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return os.access(policy, os.R_OK) and "[never]" not in policy.read_text()


class Kernel:
    """Loaded machine code.

    Attributes:
        name: The same in every process for the same program.
        address: That of its `entry.ENTRY`.
    """

    def __init__(self, program: Purpose) -> None:
        from talweg.kernels import admission, compiler, entry, huge_pages, tasks

        if program == ADMIT:
            self._code = compiler.load(program, admission.write_admission, entry.ENTRY)
        else:
            write = partial(entry.write_entry, task=tasks.task_for(program))
            self._code = compiler.load(program, write, entry.ENTRY)
        if isinstance(program, Program):
            self._code.set(huge_pages.PARAMETER, ctypes.addressof(huge_pages.SCHEDULE))
        self.name = f"talweg_rows_{hashlib.sha256(repr(program).encode()).hexdigest()[:16]}"
        self.address, self.is_in_place = self._code.address, program not in (MERGE, MEASURE)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 2)
        self._run: Any = signature(self.address)

    def run(self, buffers: Sequence[Buffer[int]], openmp: int = 0) -> None:
        """The caller vouches for the addresses, and keeps their memory alive.

        Args:
            openmp: See `threads.Threads`.
        """
        fields = len(buffers) * len(Buffer._fields)
        descriptions = struct.pack(f"{fields}q", *chain.from_iterable(buffers))
        status = self._run(descriptions, len(buffers), openmp)
        if status == Status.NO_MEMORY:
            raise MemoryError(MESSAGES[status])
        if status != Status.DONE:
            raise ValueError(f"{MESSAGES[status]} Received: {[b[1:] for b in buffers]}")


# Code is never unloaded, as a compiled step may hold its address.
_kernels: dict[Purpose, Kernel] = {}
_held_code: list[object] = []


def kernel_for(program: Purpose) -> Kernel:
    return _kernels.get(program) or _kernels.setdefault(program, Kernel(program))


def new_xla_handler(kernel: Kernel, version: tuple[int, int]) -> int:
    """The address by which this version of XLA's interface can call the kernel."""
    from talweg.kernels import xla

    code = _load_xla_handler()
    values = kernel.address, kernel.is_in_place, *version
    for name, value in zip(xla.PARAMETERS, values, strict=True):
        code.set(name, value)
    _held_code.append(code)
    return code.address


def _load_xla_handler() -> "LoadedCode":
    from talweg.kernels import compiler, xla

    return compiler.load(xla.HANDLER, xla.write_handler, xla.HANDLER)


@cache
def row_sums_kernel() -> _Function | None:
    """See `row_sums.ENTRY`; None if it cannot be had. The caller vouches for the addresses."""

    def load() -> "LoadedCode":
        from talweg.kernels import compiler, row_sums

        return compiler.load(row_sums.ENTRY, row_sums.write_row_sums, row_sums.ENTRY)

    return _optional_function(load, argument_count=5)


@cache
def dense_kernel(program: Program) -> _Function | None:
    """See `dense.ENTRY`; None if it cannot be had. The caller vouches for the addresses."""

    def load() -> "LoadedCode":
        from talweg.kernels import compiler, dense

        write = partial(dense.write_entry, program=program)
        return compiler.load((dense.ENTRY, program), write, dense.ENTRY)

    return _optional_function(load, argument_count=8)


def _optional_function(load: Callable[[], "LoadedCode"], argument_count: int) -> _Function | None:
    """For callers that have another way to the same numbers, and need no reason."""
    if why_not_installed():
        return None
    try:
        code = load()
    except Exception:
        return None
    _held_code.append(code)
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + argument_count))(code.address)
