"""`protocol.CompiledSettings` where every update runs in Python, and so reads its settings anew."""

from collections.abc import Callable
from typing import Any

from talweg.backend.protocol import Tensor


class Settings:
    def __init__(self, tensor: Callable[[float, str], Tensor]) -> None:
        self._tensor = tensor

    def note_use(self) -> None:
        """Nothing is built in."""

    def number(self, name: str, value: float, dtype: str) -> Tensor:
        return self._tensor(value, dtype)

    def change(self, name: str, value: Any) -> None:
        """The next update reads it."""
