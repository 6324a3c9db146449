"""The only package that imports a framework, and only the active one.

`native` is the active back end; `protocol.Backend` says what it offers. `kernels` is its way to
run row kernels.
"""

from typing import cast

import keras

from talweg.backend.protocol import Backend, Tensor, Variable
from talweg.backend.row_kernels import RowKernels

native: Backend
kernels: RowKernels
StandInVariable: type = keras.Variable
"""The class for a float dtype that `native.integer_rows_dtype` has put in an integer's place."""

if keras.backend.backend() == "jax":
    from talweg.backend import jax as _jax

    native, kernels = _jax, _jax.kernels
elif keras.backend.backend() == "tensorflow":
    from talweg.backend import tensorflow as _tensorflow

    native, kernels = _tensorflow, _tensorflow.kernels
    StandInVariable = _tensorflow.StandInVariable
elif keras.backend.backend() == "torch":
    from talweg.backend import torch as _torch

    native, kernels = _torch, _torch.kernels
else:
    from talweg.backend import inference as _inference

    native, kernels = cast(Backend, _inference), cast(RowKernels, None)  # it never trains

__all__ = ["StandInVariable", "Tensor", "Variable", "kernels", "native"]
