"""What has to happen before Keras is imported."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

VERSION = "0.3.0"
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


def is_python_m_talweg() -> bool:
    """Whether Python is importing the package only to run its `__main__`.

    This is the one look at how the process was started. `import talweg` has to import Keras, to
    register its classes, and `python -m talweg` has to work without a back end. Python imports the
    package first in both cases, and tells it nothing. A script is never affected.
    """
    if hasattr(sys.modules.get("__main__"), "__file__"):
        return False
    words = iter(sys.orig_argv)
    option = next((word for word in words if word.startswith(("-m", "-c"))), "")
    return option.startswith("-m") and (option[2:] or next(words, "")) in ("talweg", "talweg.cli")


def _configured_backend() -> str:
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    try:
        return str(json.loads((home / "keras.json").read_text())["backend"])
    except (OSError, ValueError, KeyError):
        return "tensorflow"  # Keras's default
