import gc
import os

import pytest

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import talweg  # isort: skip  (first, so that it can choose an installed back end)
import keras
import numpy as np
from hypothesis import settings

BACKEND = keras.backend.backend()

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(*names): about something only these back ends have")
    config.addinivalue_line("markers", "once: no back end has a part in it, so one runs it")


def pytest_report_header():
    return f"Keras {keras.__version__} on {BACKEND}"


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if item.get_closest_marker("once"):
            return BACKEND == "jax"
        marker = item.get_closest_marker("backend")
        return marker is None or BACKEND in marker.args

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    # Else the collector would walk all that the frameworks have imported, over and over.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def float64():
    """Double precision throughout, the learning rate included."""
    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx("float32")
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_explicit_x64_dtypes", "warn")  # Keras only ever turns it on
    keras.config.set_x64_mode(mode)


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
