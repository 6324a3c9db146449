"""Virtual environments with talweg installed as a user would have it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".venv-stacks"


def run(*command, cwd=ROOT, **variables):
    """Stop this program if the command fails. A variable of None is unset."""
    environment = {**os.environ, "PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": None, **variables}
    environment = {name: value for name, value in environment.items() if value is not None}
    words = [str(word) for word in command]
    sys.stdout.flush()
    if subprocess.run(words, cwd=cwd, env=environment).returncode:
        sys.exit(f"FAILED: {shlex.join(words)}")


def create(folder, python, job):
    """The environment's interpreter. Without that Python, say so loudly and end this program."""
    interpreter = folder / "bin" / "python"
    if interpreter.exists():
        return interpreter
    chosen = {"PYENV_VERSION": python}  # pyenv runs only the version that is chosen
    probe = subprocess.run(
        f"python{python} -V", shell=True, env=os.environ | chosen, capture_output=True
    )
    if probe.returncode:
        notice = f"!!!!!!!! SKIPPED {job}: there is no python{python} on this machine !!!!!!!!"
        HOME.mkdir(exist_ok=True)
        with (HOME / "skipped").open("a") as notices:  # `make` repeats them at the very end
            print(notice, file=notices)
        print(notice)
        sys.exit(0)
    run(f"python{python}", "-m", "venv", folder, **chosen)
    return interpreter


def install(interpreter, *arguments):
    # Compiling all of a framework's files would take long; those in use are compiled on import.
    run(interpreter, "-m", "pip", "install", "-qq", "--no-compile", *arguments)


def built_wheel(interpreter, folder):
    run(interpreter, "-m", "pip", "wheel", "-qq", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(Path(folder).glob("talweg-*.whl"))
