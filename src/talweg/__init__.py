"""The optimizer toolkit for Keras 3, on TensorFlow, JAX and PyTorch."""

from talweg.startup import choose_installed_backend

choose_installed_backend()

from talweg import callbacks, layers, optimizers, schedules, transforms  # noqa: E402
from talweg.batch_norm import refresh_batch_norm  # noqa: E402
from talweg.engine.notices import SlowPathWarning, TalwegWarning  # noqa: E402
from talweg.engine.rows import Rows  # noqa: E402

__version__ = "0.1.0"
__all__ = [
    "Rows",
    "SlowPathWarning",
    "TalwegWarning",
    "callbacks",
    "layers",
    "optimizers",
    "refresh_batch_norm",
    "schedules",
    "transforms",
]
