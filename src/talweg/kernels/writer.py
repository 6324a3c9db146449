"""Writing an LLVM function with Python's operators and `with` blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

BIT, INT32, INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT, VOID = ir.FloatType(), ir.VoidType()


def _operator(instruction: str, *predicate: str) -> Callable[["Int", "Int | int"], "Int"]:
    def operate(left: "Int", right: "Int | int") -> "Int":
        code = left.code
        emit = getattr(code.builder, instruction)
        return Int(code, emit(*predicate, left.value, code.integer(right).value))

    return operate


@dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer, an address or a condition, which is known when the code runs."""

    code: "Writer"
    value: Any

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __floordiv__ = _operator("sdiv")
    __mod__ = _operator("srem")
    __rshift__ = _operator("lshr")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lt__ = _operator("icmp_signed", "<")
    __le__ = _operator("icmp_signed", "<=")
    __gt__ = _operator("icmp_signed", ">")
    __ge__ = _operator("icmp_signed", ">=")
    equals = _operator("icmp_signed", "==")
    differs = _operator("icmp_signed", "!=")

    def __invert__(self) -> "Int":
        return Int(self.code, self.code.builder.not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("The value is not known yet; branch on it with `Writer.when`.")


@dataclass(frozen=True)
class Cell:
    """A local variable, which LLVM keeps in a register."""

    code: "Writer"
    pointer: Any

    def get(self) -> Int:
        return Int(self.code, self.code.builder.load(self.pointer))

    def set(self, value: Int | int) -> None:
        self.code.builder.store(self.code.integer(value).value, self.pointer)


@dataclass(frozen=True)
class Integers:
    """An array of 32- or 64-bit integers."""

    address: Int
    type: Any = INT64

    def _pointer(self, index: Int | int) -> Any:
        return self.address.code.pointer(self.address + index * (self.type.width // 8), self.type)

    def __getitem__(self, index: Int | int) -> Int:
        builder = self.address.code.builder
        return Int(self.address.code, builder.sext(builder.load(self._pointer(index)), INT64))

    def __setitem__(self, index: Int | int, value: Int | int) -> None:
        code = self.address.code
        code.builder.store(
            code.builder.trunc(code.integer(value).value, self.type), self._pointer(index)
        )


class Writer:
    """Of one function whose arguments and result are 64-bit integers, or addresses."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(INT64, [INT64] * argument_count), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Int(self, argument) for argument in self.function.args]

    def integer(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self, INT64(value))

    def pointer(self, address: Int, type: Any) -> Any:
        return self.builder.inttoptr(address.value, type.as_pointer())

    def address_of(self, pointer: Any) -> Int:
        return Int(self, self.builder.ptrtoint(pointer, INT64))

    def local(self, type: Any) -> Any:
        """A pointer to room on the stack."""
        entry = ir.IRBuilder(self.function.entry_basic_block)
        entry.position_at_start(self.function.entry_basic_block)
        pointer = entry.alloca(type)
        self.builder.position_at_end(self.builder.block)  # which that may have shifted
        return pointer

    def cell(self, initial: Int | int) -> Cell:
        cell = Cell(self, self.local(self.integer(initial).value.type))
        cell.set(initial)
        return cell

    def local_integers(self, count: int) -> Integers:
        return Integers(self.address_of(self.local(ir.ArrayType(INT64, count))))

    def parameter(self, name: str) -> Int:
        """A value that is no part of the cached code; see `compiler.LoadedCode.set`."""
        variable = ir.GlobalVariable(self.module, INT64, name)
        variable.initializer = INT64(0)
        return Int(self, self.builder.load(variable))

    def select(self, condition: Int, then: Int | int, otherwise: Int | int) -> Int:
        options = self.integer(then).value, self.integer(otherwise).value
        return Int(self, self.builder.select(condition.value, *options))

    def smaller(self, first: Int, second: Int | int) -> Int:
        return self.select(first < second, first, second)

    def larger(self, first: Int, second: Int | int) -> Int:
        return self.select(first > second, first, second)

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        with self.builder.if_then(condition.value):
            yield

    @contextmanager
    def as_long_as(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def counting(self, stop: Int, start: int = 0, step: int = 1) -> Iterator[Int]:
        counter = self.cell(start)
        with self.as_long_as(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        """A function of this module, of the C library or of LLVM's own, on LLVM values."""
        function = self.module.globals.get(name)
        if function is None:
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            function = ir.Function(self.module, signature, name)
        return self.builder.call(function, arguments)

    def call_with_integers(self, name: str, *arguments: Int | int, result: Any = INT64) -> Int:
        """On the 64-bit systems that have kernels, these are passed as pointers and ints are."""
        value = self.call(name, result, [self.integer(argument).value for argument in arguments])
        return Int(self, self.builder.sext(value, INT64) if result is INT32 else value)

    def call_address(self, address: Int, *arguments: Int) -> Int:
        function = self.pointer(address, ir.FunctionType(INT64, [INT64] * len(arguments)))
        return Int(self, self.builder.call(function, [argument.value for argument in arguments]))

    def allocate(self, size: Int) -> Int:
        """The address is 0 if there is no memory."""
        return self.call_with_integers("malloc", size)

    def release(self, address: Int) -> None:
        self.call_with_integers("free", address, result=VOID)

    def finish(self, result: Int | int) -> None:
        self.builder.ret(self.integer(result).value)
