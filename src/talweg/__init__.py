"""The optimizer toolkit for Keras 3, on TensorFlow, JAX and PyTorch."""

from talweg.startup import choose_installed_backend

choose_installed_backend()

from talweg import layers, optimizers  # noqa: E402
from talweg.engine.notices import SlowPathWarning, TalwegWarning  # noqa: E402
from talweg.engine.rows import Rows  # noqa: E402

__version__ = "0.1.0"
__all__ = ["Rows", "SlowPathWarning", "TalwegWarning", "layers", "optimizers"]
