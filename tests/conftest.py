# ruff: noqa: E402 (the settings come before the frameworks)
import gc
import os
import zlib
from contextlib import contextmanager

import pytest

os.environ.setdefault("MPLBACKEND", "agg")
# On a GPU, XLA would sum repeated ids in any order, and tests compare whole runs bit for bit.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Else torch's compiler tries out each instruction set of the CPU, each in a process of its own.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Imports make many objects, and no garbage. The collector starts again once tests are collected.
gc.disable()

import talweg  # isort: skip  (first, so that it can choose an installed back end)
import keras
import numpy as np
from hypothesis import settings

from support.arrays import ON_CPU

BACKEND = keras.backend.backend()
SLOW_FOLDERS = {"jax": {"addons", "callbacks", "groups", "keyed", "missing", "wrappers"}}
SLOW_FOLDERS["tensorflow"] = SLOW_FOLDERS["jax"] | {"checkpoints", "config", "engine"}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parts = ["quick", "rest", "repeats", "stack"]
    parser.addoption("--part", choices=parts, help="see `part_of` and `is_for_stacks`")


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(*names): about something only these back ends have")
    config.addinivalue_line("markers", "once: no back end has a part in it, so one runs it")
    config.addinivalue_line("markers", "full(*names): slow on these back ends, or on all")
    config.addinivalue_line("markers", "in_turn: the back ends share out its slow cases")
    config.addinivalue_line("markers", "cpu: about kernels or errors that only a CPU has")
    config.addinivalue_line("markers", "stack: also runs on each set of versions")


def pytest_report_header():
    return f"Keras {keras.__version__} on {BACKEND}"


def backends_of(item):
    if item.get_closest_marker("once"):
        return ("jax",)
    marker = item.get_closest_marker("backend")
    return ("jax", "tensorflow", "torch") if marker is None else marker.args


def is_left_to_torch(item):
    """Tracing and compiling make each `fit` slow, so for some folders torch alone is quick."""
    is_for_here = any(map(item.get_closest_marker, ("stack", "once", "backend")))
    return item.path.parent.name in SLOW_FOLDERS.get(BACKEND, ()) and not is_for_here


def part_of(item):
    """A slow case is a repeat here if it is another back end's turn to run it."""
    if not any(not m.args or BACKEND in m.args for m in item.iter_markers("full")):
        return "rest" if is_left_to_torch(item) else "quick"
    if not item.get_closest_marker("in_turn"):
        return "rest"
    backends = backends_of(item)
    turn = zlib.crc32(item.name.encode()) % len(backends)
    return "rest" if backends[turn] == BACKEND else "repeats"


def is_for_stacks(item):
    """Of a marked test, the cases that are quick on some back end."""
    return item.get_closest_marker("stack") and all(m.args for m in item.iter_markers("full"))


def pytest_collection_modifyitems(config, items):
    part = config.getoption("part")

    def applies(item):
        is_for_this_device = ON_CPU or not item.get_closest_marker("cpu")
        is_wanted = is_for_stacks(item) if part == "stack" else part in (None, part_of(item))
        return is_wanted and is_for_this_device and BACKEND in backends_of(item)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    # Else the collector would walk all that the frameworks have imported, over and over.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


@pytest.fixture
def float64():
    """Double precision throughout, the learning rate included."""
    with _allowing_64_bits():
        keras.config.set_floatx("float64")
        yield
        keras.config.set_floatx("float32")


@contextmanager
def _allowing_64_bits():
    if BACKEND == "jax":
        import jax
    if hasattr(keras.config, "set_x64_mode"):
        mode = keras.config.x64_mode()
        keras.config.set_x64_mode("explicit_x64")
        yield
        if BACKEND == "jax":
            jax.config.update("jax_explicit_x64_dtypes", "warn")  # Keras only ever turns it on
        keras.config.set_x64_mode(mode)
    elif BACKEND == "jax":  # before Keras 3.16
        jax.config.update("jax_enable_x64", True)
        yield
        jax.config.update("jax_enable_x64", False)
    else:
        yield


@pytest.fixture
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def quick_compiler():
    """On torch, trace and differentiate as `torch.compile` does, but generate no C++."""
    if BACKEND != "torch":
        yield
        return
    import torch

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.fixture
def example_names():
    """The names that the examples in the docs and docstrings take for granted."""
    return {"keras": keras, "np": np, "talweg": talweg}
