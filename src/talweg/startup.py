"""What has to happen before Keras is imported."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

BACKENDS = ("tensorflow", "jax", "torch")


def choose_installed_backend(quickest: bool = False) -> None:
    """Point Keras at an installed back end, where its default would fail to import.

    With `quickest`, any will do, so it takes the one that starts soonest.
    """
    if "keras" in sys.modules or os.environ.get("KERAS_BACKEND"):
        return
    configured = _configured_backend()
    if not quickest and (configured not in BACKENDS or find_spec(configured)):
        return
    for name in ("jax", "torch", "tensorflow") if quickest else BACKENDS:
        if find_spec(name):
            os.environ["KERAS_BACKEND"] = name
            return
    raise ImportError(
        "talweg needs a Keras back end, and none is installed. "
        "Install it with one of the extras `jax`, `tensorflow` or `torch`."
    )


def is_the_command() -> bool:
    """Whether this process is the `talweg` command, which must start without a back end."""
    if sys.argv and sys.argv[0] == "-m":  # Python is still importing the module to run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") in ("talweg", "talweg.cli")
    return bool(sys.argv) and Path(sys.argv[0]).name in ("talweg", "talweg.exe")


def _configured_backend() -> str:
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    try:
        return str(json.loads((home / "keras.json").read_text())["backend"])
    except (OSError, ValueError, KeyError):
        return "tensorflow"  # Keras's default
