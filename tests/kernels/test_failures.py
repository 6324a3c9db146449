"""When llvmlite is installed and does not work, there is a reason, and no crash."""

import functools
import sys

import numpy as np
import pytest

from support import raw_kernels
from support.arrays import compiled_apply, snapshot, tensor, variable
from support.processes import run_python
from talweg import Rows, TalwegWarning, backend, optimizers
from talweg.kernels import library
from talweg.kernels.program import Recorder
from talweg.store.formats import hashing

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.stack,
    pytest.mark.skipif(not raw_kernels.HAS_KERNELS, reason="a stack without the extra `fast`"),
]


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """The cache on disk is empty, and calling this forgets what the process has loaded."""

    def forget():
        monkeypatch.setattr(library, "_kernels", {})
        for name in ("why_unavailable", "failure", "why_not_compiled", "row_sums_kernel"):
            monkeypatch.setattr(library, name, functools.cache(getattr(library, name).__wrapped__))

    monkeypatch.setenv("TALWEG_CACHE_DIR", str(tmp_path))
    forget()
    return forget


def fail(*arguments, **keywords):
    raise RuntimeError("out of order\nand a long listing")


def unused_program(operation):
    """One that no other test has loaded."""
    recorder = Recorder(3, 2)
    gradient, weight = recorder.gradient((3, 2)), recorder.column((3, 2))
    return recorder.finish([recorder.apply("cos", recorder.apply(operation, gradient, weight))])[0]


REASON = "a kernel cannot be compiled or loaded (RuntimeError: out of order)"
BREAKS = {
    "compiling": "llvmlite.binding.create_pass_builder",
    "loading": "llvmlite.binding.create_mcjit_compiler",
    "merge": "talweg.kernels.tasks.MergeRows.write",
    "measure": "talweg.kernels.tasks.MeasureRows.write",
    "XLA's handler": "talweg.kernels.xla.write_handler",
}


@pytest.mark.once
@pytest.mark.parametrize("broken", BREAKS.values(), ids=BREAKS)
def test_a_failure_of_any_shared_code_is_the_reason(broken, restart, monkeypatch):
    monkeypatch.setattr(broken, fail)
    assert library.failure() == library.why_unavailable() == REASON


def test_training_goes_on_by_rows_with_one_warning(restart, monkeypatch):
    monkeypatch.setattr(BREAKS["compiling"], fail)
    table, rule = variable(np.ones((3, 2))), optimizers.SGD(0.25, lazy=True, clipnorm=100.0)
    optimizer = optimizers.MovingAverage(rule)
    apply = compiled_apply(optimizer, [table], xla=False)
    rows = Rows(tensor([1, 1], "int32"), tensor([[1.0, 2.0], [1.0, 2.0]]))
    with pytest.warns(TalwegWarning, match="without row kernels.*out of order") as warned:
        apply([rows]), apply([rows])
    assert [each.category for each in warned].count(TalwegWarning) == 1
    assert snapshot([table])[0].tolist() == [[1, 1], [0, -1], [1, 1]]
    assert optimizer.table_paths()[0][1:] == ("rows", REASON)


def test_one_program_s_failure_is_found_once_and_spares_the_others(monkeypatch):
    from talweg.kernels import tasks

    tries, good, bad = [], unused_program("multiply"), unused_program("divide")
    assert backend.kernels.why_not_compiled(good) is None
    assert good in library._kernels
    monkeypatch.setattr(tasks, "UpdateRows", lambda program: tries.append(program) or fail())
    assert [backend.kernels.why_not_compiled(bad) for _ in range(2)] == [REASON] * 2
    assert tries == [bad]
    assert library.failure() is library.why_unavailable() is None


@pytest.mark.backend("jax")
def test_a_handler_that_xla_refuses_is_a_reason(monkeypatch):
    monkeypatch.setattr("jax.ffi.register_ffi_target", fail)
    assert backend.kernels.why_not_compiled(unused_program("subtract")) == REASON


@pytest.mark.once
def test_a_missing_c_function_is_named(restart, monkeypatch):
    from talweg.kernels import arithmetic

    monkeypatch.setitem(arithmetic._FROM_C, "cos", "no_such_cosf")
    assert "lacks the C functions ['no_such_cosf']" in library.why_not_compiled(
        unused_program("add")
    )


@pytest.mark.once
@pytest.mark.parametrize("fault", ["no machine code", "other machine code", "a missing function"])
def test_a_cached_file_that_does_not_load_is_replaced(fault, restart, monkeypatch, tmp_path):
    from talweg.kernels import compiler, xla

    faulty = {
        "no machine code": lambda right: right._replace(machine_code=b"no machine code"),
        "other machine code": lambda right: compiler._compiled(xla.write_handler),
        "a missing function": lambda right: right._replace(imports=["no_such_function"]),
    }[fault]
    write, tables = compiler._write, raw_kernels.random_tables(np.random.default_rng(0), [3], 9)
    with monkeypatch.context() as patch:  # the checksum is right
        patch.setattr(compiler, "_write", lambda path, key, code: write(path, key, faulty(code)))
        expected = raw_kernels.measured(tables, threads=1)
    restart()
    assert np.array_equal(raw_kernels.measured(tables, threads=1), expected)
    restart()
    monkeypatch.setattr(compiler, "_compiled", fail)
    assert np.array_equal(raw_kernels.measured(tables, threads=1), expected)


@pytest.mark.once
def test_rows_get_the_same_hashes_without_their_kernel(restart, monkeypatch, tmp_path):
    array = np.random.default_rng(0).random((2**17, 16), "float32")
    expected = hashing.row_hashes(array)
    assert library.row_sums_kernel() is not None
    restart()
    monkeypatch.setattr(BREAKS["loading"], fail)
    assert np.array_equal(hashing.row_hashes(array), expected)
    assert library.row_sums_kernel() is None


@pytest.mark.once
@pytest.mark.parametrize(
    ("version", "reason"),
    [("0.43.0", "llvmlite 0.43.0 is older"), ("0.44rc1", "None"), ("0+unknown", "None")],
)
def test_an_old_llvmlite_is_no_failure_and_an_odd_version_is_tried(version, reason, monkeypatch):
    monkeypatch.setattr(library.metadata, "version", lambda name: version)
    assert str(library.why_unavailable.__wrapped__()).startswith(reason)
    assert library.failure.__wrapped__() is None


ASKS = """
import sys, types
sys.modules["talweg"] = types.ModuleType("talweg")  # without Keras
sys.modules["talweg"].__path__ = {path}
from talweg.kernels import library
assert library.failure() == library.why_unavailable() and library.row_sums_kernel() is None
print(library.failure())
""".format(path=list(sys.modules["talweg"].__path__))


@pytest.mark.once
def test_a_broken_shared_library_is_the_reason(tmp_path):
    breaks = """
import ctypes
def refuse(self, name, *arguments, **keywords):
    raise OSError(f"{name}: invalid ELF header")
import numpy
ctypes.CDLL.__init__ = refuse
"""
    assert "OSError" in run_python(breaks + ASKS, tmp_path)


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's `prctl`")
def test_a_process_without_executable_memory_has_no_kernels(tmp_path):
    forbids = """
import ctypes, sys
SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(SET_MDWE, *map(ctypes.c_long, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit()
"""
    reason = run_python(forbids + ASKS, tmp_path)
    if not reason:
        pytest.skip("Linux can forbid that only since 6.3.")
    assert "cannot allocate executable memory" in reason
