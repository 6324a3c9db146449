"""Programs that need a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def start_python(program, folder, **variables):
    """The program can import `support`, and runs on the current back end unless told otherwise."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=folder,
        env=environment,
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
