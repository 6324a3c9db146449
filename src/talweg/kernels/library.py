"""The kernels of this process. llvmlite is imported only once one is wanted."""

import ctypes
import hashlib
import os
import platform
import struct
import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from talweg.kernels.buffers import MESSAGES, Buffer, Status
from talweg.kernels.program import Purpose

_OLDEST_LLVMLITE = (0, 44)
_PROCESSORS = ("x86_64", "aarch64", "arm64")


@cache
def why_unavailable() -> str | None:
    if os.name != "posix" or platform.machine() not in _PROCESSORS or sys.maxsize < 2**32:
        return "kernels need Linux or macOS on a 64-bit x86 or Arm processor"
    try:
        version = metadata.version("llvmlite")
    except metadata.PackageNotFoundError:
        return "talweg's extra `fast` is not installed"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_LLVMLITE:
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
        xla_handler: Its address, if it was asked for.
    """

    def __init__(self, program: Purpose, xla_version: tuple[int, int] | None) -> None:
        from talweg.kernels import compiler, entry, xla

        self._engine = compiler.loaded(program, xla_version)
        self.name = f"talweg_rows_{hashlib.sha256(repr(program).encode()).hexdigest()[:16]}"
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._run: Any = signature(self._engine.get_function_address(entry.ENTRY))
        self.xla_handler = self._engine.get_function_address(xla.HANDLER) if xla_version else None

    def run(self, buffers: Sequence[Buffer[int]]) -> None:
        """The caller vouches for the addresses, and keeps their memory alive."""
        fields = len(buffers) * len(Buffer._fields)
        status = self._run(struct.pack(f"{fields}q", *chain.from_iterable(buffers)), len(buffers))
        if status == Status.NO_MEMORY:
            raise MemoryError(MESSAGES[status])
        if status != Status.DONE:
            raise ValueError(f"{MESSAGES[status]} Received: {[b[1:] for b in buffers]}")


_kernels: dict[Any, Kernel] = {}


def kernel_for(program: Purpose, xla_version: tuple[int, int] | None = None) -> Kernel:
    """A kernel is never unloaded, as a compiled step may hold its address."""
    key = program, xla_version
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(*key))


@cache
def row_sums_kernel() -> Any:
    """See `row_sums.ENTRY`. The caller vouches for the addresses."""
    from talweg.kernels import compiler, row_sums

    engine = compiler.engine_for(row_sums.ENTRY, row_sums.write_row_sums)
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)
    function: Any = signature(engine.get_function_address(row_sums.ENTRY))
    function.engine = engine  # which holds the code
    return function
