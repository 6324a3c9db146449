"""What a kernel computes for one row, in a form that no framework has a part in."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]

NOISE_FACTORS, NOISE_STRIDE = (25033, 19937), 40503
"""Of the hash behind stochastic rounding, which a kernel shares with the other paths."""


class NotRowWiseError(Exception):
    """A function cannot be shown to treat each row alone. The text continues "The rule ..."."""


def check_dtype(dtype: str) -> None:
    if dtype not in ("float32", "bool"):
        raise NotRowWiseError(f"computes in {dtype}")


class Extent(IntEnum):
    """What a value varies with."""

    NOTHING = 0
    ROW = 1
    ENTRY = 2


class Node(NamedTuple):
    """An operation on earlier nodes, by their places; or an input, by its `number`.

    All values are float32, and a truth value is 0 or 1.
    """

    operation: str
    extent: Extent
    arguments: tuple[int, ...] = ()
    number: int = 0


class Program(NamedTuple):
    """From a row's gradient and its columns (the weight, then each slot) to their new values.

    It holds no shape and no number, so one kernel serves all widths and hyper-parameters.

    Attributes:
        results: For each column, the node of its new value.
        fields: So many of the last columns, each of one value a row, lie side by side in one
            buffer. A row then waits for one fetch from memory for them all.
        narrow: For each column, None if it is float32. For one in bfloat16, the number that sets
            its noise of rounding apart from the other columns'.
        seed: The node with this call's seed for that noise, if it changes such a column.
    """

    nodes: tuple[Node, ...]
    gradient: Extent
    columns: tuple[Extent, ...]
    results: tuple[int, ...]
    fields: int = 0
    narrow: tuple[int | None, ...] = ()
    seed: int | None = None

    def count_of(self, kind: str) -> int:
        """How many inputs of the kind "number" or "constant" it must be given."""
        return max((node.number + 1 for node in self.nodes if node.operation == kind), default=0)


MERGE, MEASURE, ADMIT = "merge", "measure", "admit"
Purpose: TypeAlias = Program | str
"""What a kernel is for: a program to update rows by, `MERGE`, `MEASURE` or `ADMIT`."""


class Traced(NamedTuple):
    """A program with the constants that were in its trace."""

    program: Program
    constants: tuple[float, ...]


class Value(NamedTuple):
    """A node, and the shape that its tensor had in the trace."""

    place: int
    shape: Shape


Operand: TypeAlias = Value | float


class Recorder:
    """Takes down a trace over `rows` rows, and refuses whatever mixes rows or moves entries.

    `rows` must differ from every other length, so that a shape shows which axis is theirs.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._rows, self._width = rows, width
        self._nodes: list[Node] = []
        self._constants: list[float] = []
        self._columns: list[Value] = []
        self._narrow: list[int | None] = []
        self._gradient = Extent.ENTRY

    def _extent_of(self, shape: Shape) -> Extent:
        size = math.prod(shape)
        if size == 1:
            return Extent.NOTHING
        if shape[0] != self._rows or size not in (self._rows, self._rows * self._width):
            raise NotRowWiseError("makes a tensor with neither one value a row nor one an entry")
        return Extent.ENTRY if size == self._rows * self._width else Extent.ROW

    def _add(self, node: Node, shape: Shape) -> Value:
        self._extent_of(shape)
        self._nodes.append(node)
        return Value(len(self._nodes) - 1, tuple(shape))

    def gradient(self, shape: Shape) -> Value:
        self._gradient = self._extent_of(shape)
        return self._add(Node("gradient", self._gradient), shape)

    def column(self, shape: Shape, narrow: int | None = None) -> Value:
        """See `Program.narrow`. Only a column with a value for each entry can be that."""
        self._narrow.append(narrow)
        node = Node("column", self._extent_of(shape), number=len(self._columns))
        self._columns.append(self._add(node, shape))
        return self._columns[-1]

    def number(self, index: int) -> Value:
        """A scalar that changes from call to call."""
        return self._add(Node("number", Extent.NOTHING, number=index), ())

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        self._constants.append(float(operand))
        return self._add(Node("constant", Extent.NOTHING, number=len(self._constants) - 1), ())

    def constant_of(self, operand: Operand) -> float | None:
        if not isinstance(operand, Value):
            return float(operand)
        node = self._nodes[operand.place]
        return self._constants[node.number] if node.operation == "constant" else None

    def apply(self, operation: str, *operands: Operand) -> Value:
        """One of `arithmetic`'s operations or of `_COMPOSED`, with broadcasting."""
        if operation == "power" and (special := _POWERS.get(self.constant_of(operands[1]))):
            operation, operands = special, operands[:1]
        if operation in _COMPOSED:
            return self.value(_COMPOSED[operation](self.apply, *operands))
        values = list(map(self.value, operands))
        shapes = {value.shape for value in values if math.prod(value.shape) > 1}
        full = {shape for shape in shapes if self._extent_of(shape) == Extent.ENTRY}
        rank = max(len(value.shape) for value in values)
        if len(full) > 1 or any(len(shape) != rank for shape in shapes):
            raise NotRowWiseError("broadcasts across rows or entries")
        extent = max(self._nodes[value.place].extent for value in values)
        node = Node(operation, extent, tuple(value.place for value in values))
        return self._add(node, next(iter(full or shapes), (1,) * rank))

    def cast(self, operand: Operand, dtype: str) -> Value:
        """A constant may pass through any dtype that holds it."""
        constant = self.constant_of(operand)
        if dtype == "bool":
            return self.apply("truth", operand)
        is_whole_number = constant is not None and constant.is_integer() and "int" in dtype
        if not (is_whole_number or (constant is not None and dtype == "float64")):
            check_dtype(dtype)
        return self.value(operand)

    def reshaped(self, operand: Operand, shape: Shape) -> Value:
        """By a reshape or a broadcast, which keep the rows on the first axis."""
        self._extent_of(shape)
        return Value(self.value(operand).place, tuple(shape))

    def summed(self, operand: Operand, shape: Shape, is_mean: bool = False) -> Value:
        """Over the axes that are gone from `shape`."""
        value = self.value(operand)
        if math.prod(shape) == math.prod(value.shape):
            return self.reshaped(value, shape)
        if self._extent_of(shape) != Extent.ROW:
            raise NotRowWiseError("sums over several rows")
        total = self._add(Node("row_sum", Extent.ROW, (value.place,)), shape)
        return self.apply("divide", total, self._width) if is_mean else total

    def finish(
        self, results: Sequence[Operand], fields: int = 0, seed: Value | None = None
    ) -> Traced:
        """Leave out what the new values of the columns do not need."""
        values = list(map(self.value, results))
        if [value.shape for value in values] != [column.shape for column in self._columns]:
            raise NotRowWiseError("returns a tensor of another shape than it was given")
        needed = {value.place for value in (*values, seed) if value}
        for place in reversed(range(len(self._nodes))):
            if place in needed:
                needed.update(self._nodes[place].arguments)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        nodes = [self._nodes[place] for place in moved]
        program = Program(
            tuple(n._replace(arguments=tuple(moved[a] for a in n.arguments)) for n in nodes),
            self._gradient,
            tuple(self._nodes[column.place].extent for column in self._columns),
            tuple(moved[value.place] for value in values),
            fields,
            tuple(self._narrow),
            moved[seed.place] if seed else None,
        )
        return Traced(program, tuple(self._constants[: program.count_of("constant")]))


_POWERS: dict[float | None, str] = {
    1: "same",
    2: "square",
    0.5: "sqrt",
    -0.5: "rsqrt",
    -1: "inverse",
}
_COMPOSED: dict[str, Callable[..., Operand]] = {
    "same": lambda do, x: x,
    "square": lambda do, x: do("multiply", x, x),
    "inverse": lambda do, x: do("divide", 1.0, x),
    "rsqrt": lambda do, x: do("divide", 1.0, do("sqrt", x)),
    "sigmoid": lambda do, x: do("inverse", do("add", 1.0, do("exp", do("negative", x)))),
    "relu": lambda do, x: do("maximum", x, 0.0),
    "clip": lambda do, x, low, high: do("minimum", do("maximum", x, low), high),
    "lerp": lambda do, a, b, share: do("add", a, do("multiply", do("subtract", b, a), share)),
    "is_finite": lambda do, x: do("less", do("absolute", x), math.inf),
    "is_nan": lambda do, x: do("not_equal", x, x),
    "truth": lambda do, x: do("not_equal", x, 0.0),
    "not": lambda do, x: do("equal", x, 0.0),
    "sign_or_zero": lambda do, x: do("subtract", do("greater", x, 0.0), do("less", x, 0.0)),
    "sign": lambda do, x: do("where", do("is_nan", x), x, do("sign_or_zero", x)),
}
