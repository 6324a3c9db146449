"""The code that runs a program on one row."""

from collections.abc import Sequence
from typing import Any

from talweg.kernels import bfloat16
from talweg.kernels.buffers import Buffer
from talweg.kernels.merging import row_address
from talweg.kernels.program import Extent, Node, Program
from talweg.kernels.vectors import FLOAT_SIZE, LANES, VECTOR, ZEROS, Chunk, for_each_chunk, spread
from talweg.kernels.writer import FLOAT, INT32, Int, Writer

_INSTRUCTIONS = {
    **{"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"},
    "negative": "fneg",
}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
_EXTREMES = {"maximum": ">", "minimum": "<"}
_INTRINSICS = {"absolute": "fabs"} | {name: name for name in ("sqrt", "floor", "ceil")}
_FROM_C = {"power": "powf"} | {
    name: f"{name}f" for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
}


def _operate(code: Writer, operation: str, arguments: list[Any]) -> Any:
    """On floats, or on vectors of them."""
    builder, type = code.builder, arguments[0].type
    if operation in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[operation])(*arguments)
    if operation in _INTRINSICS:
        suffix = f"v{LANES}f32" if type == VECTOR else "f32"
        return code.call(f"llvm.{_INTRINSICS[operation]}.{suffix}", type, arguments)
    if operation in _EXTREMES:
        return _extreme(code, _EXTREMES[operation], *arguments)
    if operation in _FROM_C:
        return _call_c(code, _FROM_C[operation], arguments)
    if operation in _COMPARISONS:
        return builder.uitofp(builder.fcmp_ordered(_COMPARISONS[operation], *arguments), type)
    if operation == "not_equal":
        return builder.uitofp(builder.fcmp_unordered("!=", *arguments), type)
    if operation == "where":
        return builder.select(builder.fcmp_ordered("!=", arguments[0], type(None)), *arguments[1:])
    raise ValueError(f"No kernel has this operation. Received: operation={operation!r}")


def _extreme(code: Writer, comparison: str, first: Any, second: Any) -> Any:
    """It passes a NaN on, as the frameworks do. On x86, LLVM 15 aborts at `llvm.maximum`."""
    builder = code.builder
    first_wins = builder.or_(
        builder.fcmp_ordered(comparison, first, second), builder.fcmp_unordered("uno", first, first)
    )
    return builder.select(first_wins, first, second)


def _call_c(code: Writer, name: str, arguments: list[Any]) -> Any:
    if arguments[0].type != VECTOR:
        return code.call(name, FLOAT, arguments)
    result = ZEROS
    for lane in map(INT32, range(LANES)):
        scalars = [code.builder.extract_element(argument, lane) for argument in arguments]
        result = code.builder.insert_element(result, code.call(name, FLOAT, scalars), lane)
    return result


def _load_float(address: Int) -> Any:
    return address.code.builder.load(address.code.pointer(address, FLOAT))


class RowArithmetic:
    """Creating it writes the code for what all rows share; `update` writes that for a row."""

    def __init__(
        self, code: Writer, program: Program, numbers: Buffer[Int], constants: Int
    ) -> None:
        self._code, self._program = code, program
        self._scalars: dict[int, Any] = {}
        self._inputs: dict[tuple[str, int], Int] = {}
        for place, node in self._nodes_of(Extent.NOTHING):
            if node.operation == "number":
                self._scalars[place] = _load_float(row_address(numbers, node.number))
            elif node.operation == "constant":
                self._scalars[place] = _load_float(constants + node.number * FLOAT_SIZE)
            else:
                self._scalars[place] = self._scalar(node)

    def _nodes_of(self, extent: Extent) -> list[tuple[int, Node]]:
        return [(place, n) for place, n in enumerate(self._program.nodes) if n.extent == extent]

    def _scalar(self, node: Node) -> Any:
        if not node.arguments:
            return _load_float(self._inputs[node.operation, node.number])
        return _operate(self._code, node.operation, [self._scalars[a] for a in node.arguments])

    def update(self, gradient: Int, columns: Sequence[Int], width: Int, row: Int | int = 0) -> None:
        """The addresses are those of one row. Nothing is stored before it has been read."""
        code, program = self._code, self._program
        self._inputs = {("column", i): row for i, row in enumerate(columns)}
        self._inputs["gradient", 0] = gradient
        for place, node in self._nodes_of(Extent.ROW):
            is_sum = node.operation == "row_sum"
            self._scalars[place] = self._sum(node, width) if is_sum else self._scalar(node)
        changed = [
            (index, extent, place)
            for index, (extent, place) in enumerate(
                zip(program.columns, program.results, strict=True)
            )
            if program.nodes[place] != Node("column", extent, number=index)
        ]
        wide = {index: place for index, extent, place in changed if extent == Extent.ENTRY}
        rounding = None
        if program.seed is not None:
            rounding = bfloat16.RowRounding(self._scalars[program.seed], code.integer(row))

        def store_entries(chunk: Chunk) -> None:
            known: dict[int, Any] = {}
            new = {index: self._vector(place, chunk, known) for index, place in wide.items()}
            for index, values in new.items():
                if (slot := program.narrow[index]) is not None:
                    assert rounding
                    values = rounding.rounded(chunk, values, slot)
                chunk.store(columns[index], values)

        for_each_chunk(code, width, store_entries)
        for index, extent, place in changed:
            if extent == Extent.ROW:
                code.builder.store(self._scalars[place], code.pointer(columns[index], FLOAT))

    def _vector(self, place: int, chunk: Chunk, known: dict[int, Any]) -> Any:
        if place not in known:
            node = self._program.nodes[place]
            if node.extent != Extent.ENTRY:
                known[place] = spread(self._code, self._scalars[place])
            elif not node.arguments:
                known[place] = self._load(node, chunk)
            else:
                arguments = [self._vector(argument, chunk, known) for argument in node.arguments]
                known[place] = _operate(self._code, node.operation, arguments)
        return known[place]

    def _load(self, node: Node, chunk: Chunk) -> Any:
        row = self._inputs[node.operation, node.number]
        is_narrow = node.operation == "column" and self._program.narrow[node.number] is not None
        return bfloat16.load(chunk, row) if is_narrow else chunk.load(row)

    def _sum(self, node: Node, width: Int) -> Any:
        builder, total = self._code.builder, self._code.local(VECTOR)
        builder.store(ZEROS, total)

        def add(chunk: Chunk) -> None:
            terms = chunk.within_row(self._vector(node.arguments[0], chunk, {}))
            builder.store(builder.fadd(builder.load(total), terms), total)

        for_each_chunk(self._code, width, add)
        lanes = builder.load(total)
        sums = [builder.extract_element(lanes, INT32(lane)) for lane in range(LANES)]
        while half := len(sums) // 2:
            sums = list(map(builder.fadd, sums[:half], sums[half:]))
        return sums[0]
