"""Creating an optimizer's state."""

from collections.abc import Sequence
from typing import Any, Protocol

from talweg._core.keras_hooks import patches
from talweg.backend import StandInVariable, Variable, native


class Maker(Protocol):
    """An optimizer that is being built. Whoever is given one uses it at once, and lets it go."""

    def add_variable(
        self, shape: Any, initializer: Any = ..., dtype: str | None = ..., *, name: str | None = ...
    ) -> Variable: ...

    def add_slot(
        self,
        variable: Variable,
        name: str,
        initial: float | str = ...,
        shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
    ) -> Variable: ...


def add_integers(maker: Maker, dtype: str, *slot_arguments: Any) -> Variable:
    """Their dtype may be a float's; see `Backend.integer_rows_dtype`."""
    if "int" in dtype:
        return maker.add_slot(*slot_arguments, dtype=dtype)  # type: ignore[misc]
    with patches.adding_variables_of(StandInVariable, maker) as twin:
        return twin.add_slot(*slot_arguments, dtype=dtype)


def add_integer_a_row(maker: Maker, table: Variable, name: str) -> Variable:
    dtype = native.integer_rows_dtype("int", stand_in="float64")
    return add_integers(maker, dtype, table, name, 0.0, table.shape[:1])
