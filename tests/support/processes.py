"""Programs that need a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from support.arrays import BACKEND

SUPPORT = Path(__file__).parent
FRAMEWORKS = {"jax", "tensorflow", "torch"}
OPTIONAL_FOR_KERAS = {"matplotlib", "pandas", "scipy.signal", "sklearn"}


def lean_environment(absent=None, **variables):
    """For a Python that starts quickly, as it finds none of the libraries that it has no use for.

    It can import `support`, and runs on the current back end unless told otherwise. `absent` are
    the frameworks that it lacks: by default, those of the other back ends.
    """
    if absent is None:
        backend = variables.get("KERAS_BACKEND", BACKEND)
        # Keras's NumPy back end borrows from JAX.
        absent = FRAMEWORKS - {backend if backend in FRAMEWORKS else "jax"}
    paths = filter(None, [SUPPORT / "lean", SUPPORT.parent, os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HIDDEN_MODULES": " ".join(OPTIONAL_FOR_KERAS | absent),
        **variables,
    }


def start_python(program, folder, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=folder,
        env=lean_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(program, folder, **variables):
    return finish(start_python(program, folder, **variables))


def finish(process):
    with process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output
