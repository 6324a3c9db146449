"""The one place for what differs between versions of TensorFlow."""

import tensorflow as tf

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])

WIDENS_BFLOAT16_ON_CPU = VERSION < (2, 22)
"""Whether XLA converts a whole bfloat16 table to float32, and back, to write one row."""
