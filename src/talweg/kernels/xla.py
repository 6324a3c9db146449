"""A kernel as a handler of XLA's foreign function interface (`xla/ffi/api/c_api.h`)."""

import ctypes
from typing import Any

from llvmlite import ir

from talweg.kernels.buffers import MESSAGES, Buffer, Status
from talweg.kernels.writer import INT32, INT64, Int, Integers, Writer

HANDLER = "handle_xla_call"
"""For a kernel that works in place, the last arguments must be the results' own buffers."""

PARAMETERS = "kernel_address", "is_in_place", "major_version", "minor_version"
"""The handler is compiled once. Each kernel loads a copy, and sets these."""

_METADATA_EXTENSION, _EXECUTE_STAGE, _BUFFER_TYPE, _INTERNAL_ERROR = 1, 3, 1, 13
_UNKNOWN_LAYOUT = "XLA calls talweg's row kernel in an unknown way. Pass `jit_compile=False`."


def _structure(**fields: Any) -> Any:
    """Only as far as it is read here. Every one begins with its size."""
    layout = [("struct_size", ctypes.c_size_t), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": layout})


_INT, _WORD = ctypes.c_int32, ctypes.c_int64
_Extension = _structure(type=_INT, next=_WORD, metadata=_WORD)
_Version = _structure(extension=_WORD, major=_INT, minor=_INT)
_Metadata = _structure(version=_Version, traits=_INT)
_Api = _structure(extension=_WORD, version=_Version, internal=_WORD, create_error=_WORD)
_ErrorArguments = _structure(extension=_WORD, message=_WORD, code=_INT)
_Buffer = _structure(extension=_WORD, dtype=_INT, data=_WORD, rank=_WORD, dims=_WORD)
_List = _structure(extension=_WORD, size=_WORD, types=_WORD, items=_WORD)
_Frame = _structure(extension=_WORD, api=_WORD, context=_WORD, stage=_INT, args=_List, rets=_List)


class _View:
    """A structure at an address."""

    def __init__(self, structure: Any, address: Int) -> None:
        self._structure, self.address = structure, address

    def _field(self, name: str) -> Integers:
        field = getattr(self._structure, name)
        return Integers(self.address + field.offset, INT32 if field.size == 4 else INT64)

    def __getitem__(self, name: str) -> Int:
        return self._field(name)[0]

    def __setitem__(self, name: str, value: Int | int) -> None:
        self._field(name)[0] = value

    def inner(self, name: str) -> "_View":
        return _View(dict(self._structure._fields_)[name], self._field(name).address)

    def known_size(self) -> int:
        last = getattr(self._structure, self._structure._fields_[-1][0])
        return int(last.offset + last.size)

    def has_known_size(self) -> Int:
        return self["struct_size"].equals(self.known_size())

    def is_large_enough(self) -> Int:
        return self["struct_size"] >= self.known_size()


def write_handler(module: Any) -> None:
    code = Writer(module, HANDLER, 1)
    frame = _View(_Frame, code.arguments[0])
    kernel, is_in_place, major, minor = map(code.parameter, PARAMETERS)
    _answer_metadata_query(code, frame, (major, minor))
    arguments, results = frame.inner("args"), frame.inner("rets")
    with code.when(~frame.is_large_enough()):
        _fail(code, frame, _UNKNOWN_LAYOUT)
    given = arguments["size"] - code.select(is_in_place.differs(0), results["size"], 0)
    is_known = arguments.has_known_size() & results.has_known_size()
    with code.when(~(is_known & frame["stage"].equals(_EXECUTE_STAGE) & (given >= 0))):
        _fail(code, frame, _UNKNOWN_LAYOUT)
    for items in (arguments, results):
        with code.counting(items["size"]) as place:
            is_buffer = Integers(items["types"], INT32)[place].equals(_BUFFER_TYPE)
            with code.when(~(is_buffer & _item(items, place).is_large_enough())):
                _fail(code, frame, _UNKNOWN_LAYOUT)
    with code.counting(arguments["size"] - given) as place:
        before, after = _item(arguments, given + place), _item(results, place)
        with code.when(before["data"].differs(after["data"])):
            _fail(code, frame, _UNKNOWN_LAYOUT)
    status = _run(code, kernel, arguments, given, results)
    for failure, message in MESSAGES.items():
        with code.when(status.equals(failure.value)):
            _fail(code, frame, message)
    code.finish(0)


def _item(items: _View, place: Int) -> _View:
    return _View(_Buffer, Integers(items["items"])[place])


def _run(code: Writer, kernel: Int, arguments: _View, given: Int, results: _View) -> Int:
    count, size = given + results["size"], len(Buffer._fields)
    descriptions, status = code.allocate(count * size * 8), code.cell(Status.NO_MEMORY.value)
    with code.when(descriptions.differs(0)):
        for items, length, start in ((arguments, given, 0), (results, results["size"], given)):
            with code.counting(length) as place:
                for field, value in enumerate(_described(code, _item(items, place))):
                    Integers(descriptions)[(place + start) * size + field] = value
        status.set(code.call_address(kernel, descriptions, count, code.integer(0)))
        code.release(descriptions)
    return status.get()


def _described(code: Writer, buffer: _View) -> Buffer[Int]:
    """JAX asks XLA for row-major buffers."""
    rows, width = code.cell(1), code.cell(1)
    with code.counting(buffer["rank"]) as axis:
        length = Integers(buffer["dims"])[axis]
        rows.set(code.select(axis > 0, rows.get(), length))
        width.set(code.select(axis > 0, width.get() * length, 1))
    return Buffer(buffer["data"], buffer["dtype"], rows.get(), width.get(), width.get())


def _answer_metadata_query(code: Writer, frame: _View, version: tuple[Int, Int]) -> None:
    extension = _View(_Extension, frame["extension"])
    with code.when(extension.address.differs(0)):  # noqa: SIM117 (the second reads through it)
        with code.when(extension["type"].equals(_METADATA_EXTENSION)):
            metadata = _View(_Metadata, extension["metadata"])
            with code.when(~metadata.is_large_enough()):
                _fail(code, frame, _UNKNOWN_LAYOUT)
            answer = metadata.inner("version")
            answer["struct_size"], answer["extension"] = answer.known_size(), 0
            answer["major"], answer["minor"] = version
            metadata["traits"] = 0
            code.finish(0)


def _fail(code: Writer, frame: _View, message: str) -> None:
    text = bytearray(message.encode() + b"\0")
    text_type = ir.ArrayType(ir.IntType(8), len(text))
    stored = ir.GlobalVariable(code.module, text_type, code.module.get_unique_name("message"))
    stored.initializer, stored.global_constant, stored.linkage = text_type(text), True, "private"
    error = _View(_ErrorArguments, code.local_integers(ctypes.sizeof(_ErrorArguments) // 8).address)
    error["struct_size"], error["extension"] = error.known_size(), 0
    error["message"], error["code"] = code.address_of(stored), _INTERNAL_ERROR
    create = _View(_Api, frame["api"])["create_error"]
    code.finish(code.call_address(create, error.address))
