"""Writing into the buffers of a variable on CPUs, which JAX takes to be immutable."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from talweg.backend.addresses import array_at
from talweg.backend.protocol import Tensor, Variable

# XLA copies a donated buffer if NumPy or a running program still reads it.
_donated = jax.jit(jax.lax.optimization_barrier, donate_argnums=0)


def taken_over(variable: Variable, is_in_fit: bool) -> Tensor:
    """Its value, in buffers that nothing else refers to."""
    is_held_elsewhere = not is_in_fit and sys.getrefcount(variable.value) > 2
    variable.assign((jnp.copy if is_held_elsewhere else _donated)(variable.value))
    return variable.value.block_until_ready()


def writable(x: Tensor) -> Any:
    return array_at(x.unsafe_buffer_pointer(), x.shape, x.dtype, x)


def own_memory(variable: Variable, is_in_fit: bool) -> Any:
    if [device.platform for device in variable.value.sharding.device_set] != ["cpu"]:
        return None
    return writable(taken_over(variable, is_in_fit))
