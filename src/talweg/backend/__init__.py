"""The only package that imports a framework, and only the active one.

`native` is the active back end; `protocol.Backend` says what it offers. `kernels` is its way to
run row kernels, and `processes` its way to work in several processes.
"""

from typing import cast

import keras

from talweg.backend.process_protocol import Processes
from talweg.backend.protocol import Backend, TableJoiner, Tensor, Variable
from talweg.backend.row_kernels import RowKernels

native: Backend
kernels: RowKernels
processes: Processes
joiner: TableJoiner | None = None
"""Only torch has one. The others compile a whole step."""
StandInVariable: type = keras.Variable
"""The class for a float dtype that `native.integer_rows_dtype` has put in an integer's place."""

if keras.backend.backend() == "jax":
    from talweg.backend import jax as _jax

    native, kernels, processes = _jax, _jax.kernels, _jax.processes
elif keras.backend.backend() == "tensorflow":
    from talweg.backend import tensorflow as _tensorflow

    native, kernels, processes = _tensorflow, _tensorflow.kernels, _tensorflow.processes
    StandInVariable = _tensorflow.StandInVariable
elif keras.backend.backend() == "torch":
    from talweg.backend import torch as _torch

    native, kernels, processes = _torch, _torch.kernels, _torch.processes
    joiner = _torch.joining
else:
    from talweg.backend import inference as _inference
    from talweg.backend import lone_process as _lone_process

    native, kernels = cast(Backend, _inference), cast(RowKernels, None)  # it never trains
    processes = _lone_process

__all__ = ["StandInVariable", "Tensor", "Variable", "joiner", "kernels", "native", "processes"]
