"""Compiling a kernel with LLVM, keeping it on disk, and loading it.

LLVM reports few faults of a load: it hands out an address that crashes the process when it is
called. So each of those is looked for here, and raised.
"""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding, ir

_DIGEST_SIZE = hashlib.sha256().digest_size


class _Compiled(NamedTuple):
    """Machine code, and the names of the C library's functions that it calls."""

    imports: list[str]
    machine_code: bytes


class LoadedCode:
    """One copy of a module in executable memory, which lasts as long as this object.

    Attributes:
        address: That of the function `entry`.
    """

    def __init__(self, compiled: _Compiled, entry: str) -> None:
        machine = _new_machine()
        binding.check_jit_execution()
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        if missing := [name for name in compiled.imports if not binding.address_of_symbol(name)]:
            raise RuntimeError(f"this process lacks the C functions {missing}")
        file = binding.ObjectFileRef.from_data(compiled.machine_code)
        if not file:
            raise RuntimeError("LLVM cannot read the machine code")
        self._engine.add_object_file(file)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(entry)
        if not self.address:
            raise RuntimeError(f"the machine code lacks the function {entry!r}")

    def set(self, name: str, value: int) -> None:
        """Give a `Writer.parameter` its value."""
        address = self._engine.get_global_value_address(name)
        if not address:
            raise RuntimeError(f"the machine code lacks the parameter {name!r}")
        ctypes.c_int64.from_address(address).value = value


def load(identity: object, write: Callable[[Any], None], entry: str) -> LoadedCode:
    """The code that `write` puts in a module. `identity` stands for it in the cache."""
    key = repr((identity, _toolchain())).encode()
    path = _cache_folder() / f"{hashlib.sha256(key).hexdigest()}.kernel"
    if cached := _read(path, key):
        with suppress(RuntimeError):  # then the file is replaced
            return LoadedCode(cached, entry)
    compiled = _compiled(write)
    code = LoadedCode(compiled, entry)
    _write(path, key, compiled)
    return code


@cache
def _processor() -> tuple[str, str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


@cache
def _toolchain() -> tuple[Any, ...]:
    """All but the program that the machine code depends on."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    return hashlib.sha256(sources).hexdigest(), llvmlite.__version__, _processor()


def _new_machine() -> Any:
    triple, name, features = _processor()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(name, features, codemodel="jitdefault", jit=True)


def _compiled(write: Callable[[Any], None]) -> _Compiled:
    machine, source = _new_machine(), ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    write(source)
    module = binding.parse_assembly(str(source), binding.create_context())
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = False  # the loops are short, and vectors
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    declared = [function.name for function in module.functions if function.is_declaration]
    imports = [name for name in declared if not name.startswith("llvm.")]
    return _Compiled(imports, bytes(machine.emit_object(module)))


def _cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TALWEG_CACHE_DIR") or caches / "talweg")


def _read(path: Path, key: bytes) -> _Compiled | None:
    """Only a whole file that is the user's own is run."""
    with suppress(OSError), path.open("rb") as file:
        digest, content = file.read(_DIGEST_SIZE), file.read()
        is_own = os.fstat(file.fileno()).st_uid == os.getuid()
        if is_own and digest == hashlib.sha256(key + content).digest():
            imports, _, machine_code = content.partition(b"\n")
            return _Compiled(imports.decode().split(), machine_code)
    return None


def _write(path: Path, key: bytes, compiled: _Compiled) -> None:
    """Where nothing can be written, the next process compiles again."""
    content = " ".join(compiled.imports).encode() + b"\n" + compiled.machine_code
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(key + content).digest() + content)
        os.replace(file.name, path)
