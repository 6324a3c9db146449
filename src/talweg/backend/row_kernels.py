"""What a back end offers for running row kernels; see `talweg.kernels`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from talweg.backend.protocol import IdsAndValues, Tensor, Variable
from talweg.kernels.library import wants_huge_pages
from talweg.kernels.program import Operand, Program, Purpose, Recorder, Value

NOT_ON_CPU = "kernels run on CPUs only"
SHARDED = "kernels do not run on several devices"
READS_UPDATES = "reads `step.updates`, which only `prepare` may do for a kernel"
READS_OTHER_TENSOR = "reads a tensor or variable that is not among its arguments"


@dataclass(frozen=True, eq=False)
class RowJob:
    """One program, to be run in place on several tables.

    Attributes:
        constants: float32, with a row for each table.
        columns: For each table, the variables that the program reads and writes.
    """

    program: Program
    constants: np.ndarray[Any, Any]
    columns: list[list[Variable]]


class RowKernels(Protocol):
    """Implemented by each back end's module `kernels`."""

    def why_not(self, tables: Sequence[Variable]) -> list[str | None]:
        """For each table, why no kernel can reach its memory in the current scope."""

    def why_not_compiled(self, program: Purpose) -> str | None:
        """Load the kernel that `update` would use, or say why that fails. Either is remembered."""

    def translate(
        self, function: Callable[..., list[Tensor]], recorder: Recorder, inputs: Sequence[Value]
    ) -> list[Operand]:
        """Trace `function(updates, *inputs)` into the recorder, or raise `NotRowWiseError`."""

    def update(
        self,
        job: RowJob,
        gradients: Sequence[IdsAndValues],
        numbers: Sequence[Tensor],
        are_merged: bool,
    ) -> None:
        """A row whose gradients sum to zero is left alone, unless they `are_merged`.

        The numbers are all scalars, or else all vectors with an entry for each table.
        """

    def merge(self, gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
        """`Backend.merge_rows` for several tables at once."""

    def measure(self, gradients: Sequence[IdsAndValues], row_counts: list[int]) -> Tensor:
        """For each table a row of two numbers: the merged gradient's norm, and its touched rows."""

    def admit(self, settings: Any, keys: Tensor, state: Sequence[Variable]) -> Tensor:
        """The keys' rows, by `kernels.admission`. `state` is the directory and its tallies."""


def settings_for(threads: int, are_merged: bool, row_counts: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.array([threads, are_merged, wants_huge_pages(), *row_counts], "int32")


def merge_inputs(threads: int, row_counts: Sequence[int]) -> list[np.ndarray[Any, Any]]:
    """The settings of a merge, and stand-ins for the numbers and constants that it has not."""
    nothing = np.zeros((len(row_counts), 1), "float32")
    return [settings_for(threads, False, row_counts), nothing, nothing]
