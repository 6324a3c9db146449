"""TensorFlow Addons 0.23's optimizers: `import talweg.addons as tfa`."""

from talweg.addons import callbacks, optimizers
from talweg.addons.uncovered import refusal

__all__ = ["callbacks", "optimizers"]
__getattr__ = refusal("tfa")
