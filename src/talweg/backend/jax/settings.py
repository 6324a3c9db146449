"""Getting changed settings into steps that JAX has compiled; see `protocol.CompiledSettings`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from talweg.backend.jax import versions
from talweg.backend.protocol import Tensor


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


class Settings:
    """A change has the step traced anew.

    A number that has changed once is likely to change again, as under a callback that schedules
    it. So the new trace reads it from a mutable array, and later changes cost no compilation.
    """

    def __init__(self) -> None:
        self._is_built_in = False
        self._dtypes: dict[str, str] = {}
        self._cells: dict[str, Any] = {}

    def note_use(self) -> None:
        self._is_built_in = self._is_built_in or is_tracing()

    def number(self, name: str, value: float, dtype: str) -> Tensor:
        self._dtypes[name] = dtype
        if name in self._cells:
            return self._cells[name][...].astype(dtype)
        return jnp.asarray(np.asarray(value, dtype))

    def change(self, name: str, value: Any) -> None:
        is_number = isinstance(value, int | float)
        if is_number and name in self._cells:
            self._cells[name][...] = jnp.asarray(value, "float32")
            return
        self._cells.pop(name, None)
        if not self._is_built_in:
            return
        may_have_cell = self._dtypes.get(name) == "float32" and jax.device_count() == 1
        if is_number and may_have_cell and versions.new_cell is not None:
            self._cells[name] = versions.new_cell(jnp.asarray(value, "float32"))
        self._is_built_in = False
        # An optimizer cannot find the functions that have traced it, so all must forget.
        jax.clear_caches()
