"""Getting changed settings into steps that JAX has compiled; see `protocol.CompiledSettings`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from talweg.backend.jax import versions
from talweg.backend.protocol import FindRenewal, Tensor


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


class Settings:
    """A change has the step traced anew.

    A number that has changed once is likely to change again, as under a callback that schedules
    it. So the new trace reads it from a mutable array, and later changes cost no compilation.
    """

    def __init__(self, find_renewal: FindRenewal) -> None:
        self._find_renewal = find_renewal
        self._renewals: set[Callable[[], None]] = set()
        self._dtypes: dict[str, str] = {}
        self._cells: dict[str, Any] = {}

    def note_use(self) -> None:
        if is_tracing():
            # JAX offers no way to reach a function that the user has jitted, but to forget all.
            self._renewals.add(self._find_renewal() or jax.clear_caches)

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
        if not self._renewals:
            return
        may_have_cell = self._dtypes.get(name) == "float32" and jax.device_count() == 1
        if is_number and may_have_cell and versions.new_cell is not None:
            self._cells[name] = versions.new_cell(jnp.asarray(value, "float32"))
        while self._renewals:
            self._renewals.pop()()
