"""The one place for what differs between versions of JAX."""

import re
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from talweg.backend.jax.trace import scattered_parts

OLDEST_KNOWN, NEWEST_KNOWN = "0.7", "0.12"

_KNOWN_INTERFACES = [(0, minor) for minor in range(1, 7)]  # those of JAX 0.7 to 0.12

WIDENS_BFLOAT16_ON_CPU = jax.__version_info__ < (0, 11, 2)
"""Whether XLA converts a whole bfloat16 table to float32, and back, to write one row."""

new_cell = getattr(jax, "new_ref", None)
"""Makes a mutable array that a compiled function may close over; None before JAX 0.7.2."""


def with_float64() -> AbstractContextManager[Any]:
    module = jax if jax.__version_info__ >= (0, 8) else jax.experimental
    scope: AbstractContextManager[Any] = module.enable_x64()
    return scope


@cache
def shows_rows() -> bool:
    """Whether `trace` can read this JAX's trace of the plainest lookup there is."""
    found = []

    def lookup_gradient(table: Any, ids: Any) -> None:
        gradient = jax.grad(lambda table: jnp.take(table, ids, axis=0).sum())(table)
        found.append(scattered_parts(gradient))

    table, ids = jax.ShapeDtypeStruct((3, 2), "float32"), jax.ShapeDtypeStruct((1,), "int32")
    jax.eval_shape(lookup_gradient, table, ids)
    return bool(found[0])


@cache
def foreign_interface() -> tuple[int, int]:
    """The version of XLA's interface for foreign functions, which only its header tells."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    return int(found.get("MAJOR", -1)), int(found.get("MINOR", -1))


def why_interface_is_unknown() -> str | None:
    if foreign_interface() in _KNOWN_INTERFACES:
        return None
    major, minor = foreign_interface()
    return (
        f"JAX {jax.__version__} has version {major}.{minor} of XLA's interface, unknown to talweg"
    )


def unknown_version() -> str:
    return (
        f"JAX {jax.__version__} is not known to talweg, which cannot find the touched rows in its "
        f"traces. The model is not at fault. Install a JAX from {OLDEST_KNOWN} to {NEWEST_KNOWN}, "
        "or a newer talweg."
    )
