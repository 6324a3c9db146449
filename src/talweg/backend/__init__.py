"""The only package that imports a framework, and only the active one.

`native` is the active back end; `protocol.Backend` says what it offers.
"""

from typing import cast

import keras

from talweg.backend.protocol import Backend, Tensor, Variable

native: Backend
if keras.backend.backend() == "jax":
    from talweg.backend import jax as _jax

    native = _jax
elif keras.backend.backend() == "tensorflow":
    from talweg.backend import tensorflow as _tensorflow

    native = _tensorflow
elif keras.backend.backend() == "torch":
    from talweg.backend import torch as _torch

    native = _torch
else:
    from talweg.backend import inference as _inference

    native = cast(Backend, _inference)

__all__ = ["Tensor", "Variable", "native"]
