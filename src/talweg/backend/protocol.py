"""What talweg asks of a back end."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

Tensor: TypeAlias = Any
Variable: TypeAlias = Any
IdsAndValues: TypeAlias = tuple[Tensor, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])

KERAS_LOSS_SCALER_CURE = (
    "`keras.optimizers.LossScaleOptimizer`, which `mixed_float16` adds, makes gradients dense: "
    "compile with `talweg.optimizers.LossScaleOptimizer(optimizer)`."
)
# Below this, a pass over the whole table costs less than the rest of a small step.
LARGE_TABLE_SIZE = 500_000

OTHER_USE = (
    "the loss uses it for more than lookups, as tied weights do. For a softmax over its rows, "
    "sample them with `talweg.layers.SampledSoftmax`, called with `training=True`."
)
CAST_WHOLE = "mixed precision casts it whole for each lookup. Create it with `autocast=False`."


class JoinedRows(Protocol):
    """The merged rows of several like tables, end to end."""

    ids: Tensor
    gradient: Tensor

    def read(self, column: Sequence[Variable]) -> Tensor:
        """From one variable for each table."""

    def write(self, column: Sequence[Variable], values: Tensor, old: Tensor) -> None:
        """`old` is what `read` gave."""

    def for_each_row(self, of_tables: Tensor) -> Tensor:
        """From a matrix with a row for each table."""


class TableJoiner(Protocol):
    """Where each operation is a launch of its own, tables should share as many as they can."""

    def merge(self, gradients: Sequence[IdsAndValues], row_counts: list[int]) -> list[IdsAndValues]:
        """`Backend.merge_rows` for several tables at once."""

    def kind_of(self, table: Variable, values: Tensor) -> Hashable | None:
        """Only tables of one kind can be joined, and none whose kind is None."""

    def join(self, gradients: Sequence[IdsAndValues], row_counts: list[int]) -> JoinedRows:
        """The gradients are merged already."""


class FusedJob(NamedTuple):
    """One pure function, to be run in place on each of several lists of variables.

    Attributes:
        function: From (input, the list's values, scalars) to the list's new values.
        targets: The lists. The variables in one have the shape and dtype of its input.
        borrowed: How many at the start of each list are the model's, and not the optimizer's.
        scalars: Examples of those that all targets share.
        is_element_wise: What the function claims.
        sources: Variables whose values are the inputs, if the runner is given none.
        by_set: The places of the "scalars" that are vectors, of which each target takes one entry.
        sets: Which entry that is, for each of `targets`.
    """

    function: Callable[[Tensor, list[Tensor], list[Tensor]], list[Tensor]]
    targets: list[list[Variable]]
    borrowed: int
    scalars: list[Tensor]
    is_element_wise: bool
    jit_compile: bool | str
    warn: Callable[[str], None]
    sources: Sequence[Variable] = ()
    by_set: Sequence[int] = ()
    sets: Sequence[int] = ()

    def scalars_of_targets(self, scalars: Sequence[Tensor], unstack: Any) -> list[list[Tensor]]:
        rows = scalars_of_sets(scalars, self.by_set, unstack)
        return [rows[place] for place in self.sets] if self.by_set else rows * len(self.targets)

    def size(self) -> int:
        return sum(math.prod(variables[0].shape) for variables in self.targets)


def scalars_of_sets(
    scalars: Sequence[Tensor], by_set: Sequence[int], unstack: Callable[[Tensor], Sequence[Tensor]]
) -> list[list[Tensor]]:
    """One list of true scalars for each entry of the vectors among them, or else just one."""
    entries = {place: unstack(scalars[place]) for place in by_set}
    return [
        [entries[place][row] if place in entries else x for place, x in enumerate(scalars)]
        for row in range(max(map(len, entries.values()), default=1))
    ]


Runner: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Does a `FusedJob`, given an input for each target, and the scalars."""


FindRenewal: TypeAlias = Callable[[], Callable[[], None] | None]
"""Within a trace: the function that has this step alone traced anew, if there is one."""


class CompiledSettings(Protocol):
    """Sees to it that no compiled step goes on with one optimizer's outdated settings."""

    def note_use(self) -> None:
        """The current step has the settings built in, if it is being traced."""

    def number(self, name: str, value: float, dtype: str) -> Tensor:
        """A setting as a scalar that follows `change`, also within a compiled step."""

    def change(self, name: str, value: Any) -> None:
        """From here on, an outdated step is traced anew, or else refuses to run."""


class Backend(Protocol):
    """Implemented by the modules `jax`, `tensorflow` and `torch`; in part by `inference`."""

    # The framework's own arithmetic. On torch, `keras.ops` would round float64 to float32,
    # and costs more a call than the operation on a small tensor.
    absolute: Callable[[Tensor], Tensor]
    copy: Callable[[Tensor], Tensor]
    cos: Callable[[Tensor], Tensor]
    exp: Callable[[Tensor], Tensor]
    expm1: Callable[[Tensor], Tensor]
    floor: Callable[[Tensor], Tensor]
    isfinite: Callable[[Tensor], Tensor]
    log1p: Callable[[Tensor], Tensor]
    sign: Callable[[Tensor], Tensor]
    sqrt: Callable[[Tensor], Tensor]
    tanh: Callable[[Tensor], Tensor]
    argsort: Callable[[Tensor], Tensor]
    einsum: Callable[..., Tensor]
    precise_einsum: Callable[..., Tensor]  # in float32 also where a device's default is coarser
    eigh: Callable[[Tensor], tuple[Tensor, Tensor]]
    qr: Callable[[Tensor], tuple[Tensor, Tensor]]
    zeros_like: Callable[[Tensor], Tensor]
    reshape: Callable[[Tensor, Sequence[int]], Tensor]
    stack: Callable[[Sequence[Tensor]], Tensor]
    # A Python number may stand for the last argument of these three.
    maximum: Callable[[Tensor, Tensor], Tensor]
    minimum: Callable[[Tensor, Tensor], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        """Convert a number, array, tensor or variable, with no detour through float32."""

    def constant(self, values: tuple[float, ...], dtype: str) -> Tensor:
        """A short vector that every step needs, and none writes. A device is sent it once."""

    def cast_like(self, value: Tensor, other: Tensor) -> Tensor:
        """Give a tensor the dtype of another."""

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """The same bits in another dtype of that width."""

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """Select along an axis, by a vector."""

    def unstack(self, x: Tensor, axis: int = 0) -> Sequence[Tensor]:
        """The slices along an axis."""

    def svd(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The thin `u`, `s` and `v` of `u @ diag(s) @ v.T`, largest first."""

    def choose(
        self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        """The tensors that one of two pure functions gives; a compiled step runs only that one."""

    def lerp(self, start: Tensor, end: Tensor, share: Tensor) -> Tensor:
        """`start + (end - start) * share`, in one pass where the framework can."""

    def blend(self, start: Tensor, end: Tensor, share: Tensor) -> Tensor:
        """`lerp` that gives exactly `end` for a share of 1."""

    def all_finite(self, x: Tensor) -> Tensor:
        """A scalar that is false if there is any NaN or infinity."""

    def total(self, x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        """Sum everything, or over `axes`."""

    def join_small(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same entries in fewer tensors, where that makes `norm` and `choose` quicker."""

    def norm(self, tensors: Sequence[Tensor], dtype: str, times: float) -> Tensor:
        """The Euclidean norm of all entries together, each multiplied by `times` first."""

    def expand_dims(self, x: Tensor, axis: int) -> Tensor:
        """Insert an axis of length 1."""

    def nonzero_rows(self, x: Tensor) -> Tensor:
        """A vector that is true where a row holds anything but zeros."""

    def known_values(self, arrays: Sequence[Any]) -> list[np.ndarray[Any, Any] | None]:
        """The entries of each array of integers, or None for one that is being traced."""

    def placed(self, x: Tensor, beside: Variable | None = None) -> Tensor:
        """`x` on the device of a variable, or by default on the one that Keras computes on."""

    def unusual_places(self, gradients: Sequence[Any], beside: Variable) -> Iterable[int]:
        """Of those that may be other than dense tensors on the variable's device; it is quick."""

    def on_device_of(self, x: Tensor) -> AbstractContextManager[Any]:
        """A scope in which `keras.ops` computes where `x` is."""

    def start_counter(self, variable: Variable) -> None:
        """Announce an integer scalar that has just been created at zero."""

    def read_counter(self, variable: Variable) -> Tensor:
        """A counter's value, in a form that can be branched on without waiting for a device."""

    def write_counter(self, variable: Variable, count: Tensor) -> None:
        """Assign, such that `read_counter` stays quick."""

    def host_bytes(self, x: Tensor) -> Any:
        """A buffer of the tensor's bytes, without a copy where it is on the host."""

    def own_memory(self, variable: Variable, is_in_fit: bool) -> Any:
        """Its memory as a writable NumPy array; None unless it lies whole on this host.

        A value that was read from it earlier stays as it is, except on torch. In JAX's `fit`, such
        a value is used up instead, as by a step. Let go of the array before the next step.
        """

    def has_value(self, variable: Variable) -> bool:
        """Whether the variable has been initialized; call it within `eagerly`."""

    def was_restored(self, variables: Sequence[Variable]) -> bool:
        """Whether a checkpoint that was waiting for these new, zero variables has filled them."""

    def read(self, variable: Variable) -> Tensor:
        """The variable's value. On torch it shares the variable's memory."""

    def write(self, variable: Variable, value: Tensor) -> None:
        """Assign, rounding to the variable's dtype."""

    def is_dense_like(self, gradient: Any, shape: tuple[int, ...], dtype: str) -> bool:
        """Whether this is the framework's plain tensor with that shape and dtype; it is quick."""

    def has_static_shapes(self, variable: Variable) -> bool:
        """Whether no shape in the current step of this variable may depend on a value."""

    def is_tracing(self) -> bool:
        """Whether operations are recorded for later, rather than run."""

    def is_within_step(self) -> bool:
        """Whether this code is being traced, or is run by one of several replicas."""

    def branches_freely(self, condition: Tensor) -> bool:
        """Whether `choose` on this scalar would not have to wait for a device."""

    def should_branch(self, variable: Variable) -> bool:
        """Whether `run_if` spares a variable more cheaply than `where` on its old value would.

        It does in a graph on a CPU, where XLA would copy the state first. An accelerator would
        make the host wait at each branch.
        """

    def compiled_settings(self, find_renewal: FindRenewal) -> CompiledSettings:
        """New ones, for one optimizer."""

    def can_fuse_now(self) -> bool:
        """Whether a `Runner` may be made or used in the current scope."""

    def fuse(self, job: FusedJob) -> Runner | None:
        """A quicker way to do the job than one variable and one operation at a time, if any."""

    def sparse_parts(self, gradient: Any) -> IdsAndValues | None:
        """The ids and rows of one of the framework's own sparse tensors, else None."""

    def scaled(self, gradient: Any, factor: Tensor) -> Any:
        """Multiply a dense tensor, or one of the framework's sparse ones, by a scalar."""

    def traced_parts(self, gradient: Tensor) -> IdsAndValues | None:
        """The ids and rows that a dense gradient provably was scattered from, else None."""

    def merge_rows(self, ids: Tensor, values: Tensor, row_count: int) -> IdsAndValues:
        """Sum repeated ids, and drop the rows that are out of range or sum to zero.

        Where shapes must be static, a dropped row stays as padding: id `row_count`, values 0.
        The functions below accept such ids, and never write them.
        """

    def touched_parts(self, gradient: Tensor) -> IdsAndValues | None:
        """A dense gradient's non-zero rows, as merged rows; None where shapes must be static."""

    def densify(self, ids: Tensor, values: Tensor, row_count: int) -> Tensor:
        """The dense form of merged rows."""

    def read_rows(self, variable: Variable, ids: Tensor) -> Tensor:
        """Gather the rows at merged ids."""

    def write_rows(self, variable: Variable, ids: Tensor, values: Tensor) -> None:
        """Overwrite the rows at merged ids, in place."""

    def integer_rows_dtype(self, dtype: str, stand_in: str) -> str:
        """The dtype of integer state that is to be written by rows.

        Where `dtype` would be slow it is the float dtype `stand_in`, which holds the same numbers.
        """

    def lookup(self, table: Variable, ids: Tensor) -> Tensor:
        """`keras.ops.take(table, ids, axis=0)`, such that the gradient can stay row-sparse."""

    def expect_rows(self, tables: Sequence[Variable], loss: Tensor) -> None:
        """Announce that the gradients of the lookups behind a loss go to a row-aware optimizer."""

    def is_only_looked_up(self, variable: Variable, gradient: Tensor) -> bool:
        """Of a large weight that is no table: whether its gradient comes from lookups alone."""

    def why_dense(self, table: Variable, gradient: Tensor, may_have_scaler: bool) -> str:
        """Why this gradient is not row-sparse, and the one cure that applies."""

    def table_sized_work(self, table: Variable, has_kernel: bool) -> str | None:
        """What else in the step being traced costs as much as the table, and the cure."""

    def run_if(
        self, condition: Tensor, action: Callable[[], Any], variables: Sequence[Variable]
    ) -> None:
        """Run `action`, which writes to no more than `variables`, if a scalar is true."""

    def after(self, tensors: Sequence[Tensor], value: Tensor) -> Tensor:
        """`value`, known only once the tensors or variables have been computed.

        XLA copies a table unless it can see that every read of it comes before the write.
        """

    def exchange_if(
        self,
        condition: Tensor,
        pairs: Iterable[tuple[Variable, Variable]],
        readers: Sequence[Tensor] = (),
    ) -> None:
        """Exchange the values within each pair of like variables, if a scalar is true.

        `readers` are tensors that are computed from the old values; see `after`.
        """

    def summed_replicas(self) -> int:
        """How many replicas' losses are summed, so that each must divide a mean by it."""

    def separate_replicas(self) -> int:
        """How many run the step side by side, each on its own batch and its own variables."""

    def share_rows(self, tables: Sequence[Variable]) -> None:
        """Have replicas exchange these tables' touched rows, if they would not by themselves."""

    def share_copies(self, weight: Variable, copies: Sequence[Variable]) -> None:
        """If replicas are later given the first one's weight, they get its copies of that too."""

    def across_replicas(self, action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
        """Run `action` once for all replicas, on the sum of their gradients."""

    def in_replicas(self, action: Callable[[list[Any]], None], gradients: list[Any]) -> None:
        """Within `across_replicas`, run an `action` that sums over the replicas itself."""

    def can_raise(self) -> bool:
        """Whether `raise_if` can stop the current step without losing its variables."""

    def raise_if(self, condition: Tensor, error: Exception, defer: Callable[[], None]) -> None:
        """Raise if a scalar is true; else call `defer` on the host, if even that is possible."""

    def call_if(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Call `action` on the host if a scalar is true. Under XLA it does nothing."""

    def may_train(self) -> bool:
        """False if the current call is known to get no gradients."""

    def as_update(self, function: Function) -> Function:
        """Keep a function out of autograd, and out of compilers that rewrite Python code."""

    def constants_in(self, dtype: str) -> AbstractContextManager[Any]:
        """A scope in which Python numbers meet tensors of this dtype at its full precision."""

    def eagerly(self) -> AbstractContextManager[Any]:
        """A scope that runs at once, also while a step is being traced."""
