"""Parses a pickle into plain data. Nothing that the pickle names is imported, called or constructed.

`pickle.Unpickler` with stub classes is not sufficient: it allocates whatever sizes the file claims, overflows the C
stack when it hashes a deep tuple, and cannot leave a large string on disk.
"""

from __future__ import annotations

import codecs
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange


class PickledList(list[Any]):
    """A list, tuple or set. A few bytes can nest these exponentially, so none can be hashed or printed."""

    def __repr__(self) -> str:
        return "[...]"


class PickledDict(dict[str, Any]):
    """A dictionary, with its keys as text."""

    def __repr__(self) -> str:
        return "{...}"


@dataclass(eq=False, repr=False)
class PickledObject:
    """A class or function by its qualified name or, with `args`, the result of calling it."""

    name: str
    args: PickledList | None = None
    state: Any = None
    table: PickledDict | None = None  # the items of a dict subclass
    items: PickledList | None = None  # the items of a list subclass


_OPERATIONS = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_SIZE_BYTES = {"SHORT_BINSTRING": 1, "SHORT_BINBYTES": 1, "SHORT_BINUNICODE": 1, "LONG1": 1, "BINUNICODE8": 8}
_SIZE_BYTES |= {"BINSTRING": 4, "BINBYTES": 4, "BINUNICODE": 4, "LONG4": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_NUMBERS = {"INT", "LONG", "FLOAT", "BININT", "BININT1", "BININT2", "BINFLOAT", "STRING", "UNICODE", *_SIZE_BYTES}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "EMPTY_LIST": 0, "EMPTY_SET": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def load_pickle(
    file: ByteRange,
    load_persistent: Callable[[Any], Any] = lambda identity: None,
    on_build: Callable[[PickledObject, ByteRange], None] = lambda record, file: None,
) -> Any:
    """Parse the next pickle in `file`. Long strings and bytes become unread `ByteRange`s. Python 2 strings are Latin-1.

    `on_build` is called after an object's state is set. It may consume bytes of `file` that are not pickle opcodes.
    """
    return _Unpickler(file, load_persistent, on_build).load_root()


class _Unpickler:
    def __init__(
        self,
        file: ByteRange,
        load_persistent: Callable[[Any], Any],
        on_build: Callable[[PickledObject, ByteRange], None],
    ) -> None:
        self._file, self._stream, self._load_persistent, self._on_build = (
            file,
            file.open_stream(),
            load_persistent,
            on_build,
        )
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load_root(self) -> Any:
        self._stream.seek(self._file.position)
        for count in range(1, limits.MAX_PICKLE_OPERATIONS):
            if not count % 256:
                self._file.limiter.reserve_bytes(256 * limits.OBJECT_BYTES, "the objects in the pickle")
            code = self._stream.read(1)
            if (operation := _OPERATIONS.get(code)) is None:
                raise FormatError(f"The pickle has an unknown opcode {code!r}." if code else "The pickle is truncated.")
            name = operation.name
            if name == "STOP":
                self._file.position = self._stream.tell()
                return self._stack.pop()
            argument = operation.arg and self._read_argument(name, operation.arg.reader)
            if not self._run_stack_operation(name, argument):
                self._run_object_operation(name, argument)
        raise FormatError(f"The pickle exceeds the limit of {limits.MAX_PICKLE_OPERATIONS:,} operations.")

    def _read_argument(self, name: str, reader: Callable[..., Any]) -> Any:
        if name == "STRING":  # pickletools would decode it as ASCII
            return codecs.escape_decode(reader(self._stream, decode=False))[0].decode("latin-1")
        return self._read_sized_argument(name) if name in _SIZE_BYTES else reader(self._stream)

    def _read_sized_argument(self, name: str) -> Any:
        size = int.from_bytes(self._stream.read(_SIZE_BYTES[name]), "little")
        if size > limits.MAX_NAME_LENGTH:
            byte_range = self._file.get_subrange(self._stream.tell(), size)
            self._stream.seek(size, 1)
            return PickledObject("text", PickledList([byte_range])) if "UNICODE" in name else byte_range
        data = self._stream.read(size)
        if name.startswith("LONG"):
            return int.from_bytes(data, "little", signed=True)
        if "UNICODE" in name:
            return data.decode("utf-8", "surrogatepass")
        return data.decode("latin-1") if "STRING" in name else data

    def _run_stack_operation(self, name: str, argument: Any) -> bool:
        """Run an operation on the memo or the stack, or one that pushes a simple value. False for any other."""
        stack = self._stack
        if name in _NUMBERS or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name.endswith(("PUT", "MEMOIZE")):
            self._memo[len(self._memo) if argument is None else argument % 2**32] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _TUPLES:
            stack.append(self._pop_values(_TUPLES[name]))
        elif name in ("TUPLE", "LIST", "FROZENSET"):
            stack.append(self._pop_values())
        elif name in ("POP", "POP_MARK"):
            self._pop_values(1 if name == "POP" else None)
        else:
            return name in ("PROTO", "FRAME", "READONLY_BUFFER")
        return True

    def _run_object_operation(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in ("EMPTY_DICT", "DICT"):
            stack.append(_set_items(PickledDict(), self._pop_values() if name == "DICT" else PickledList()))
        elif name in ("SETITEM", "SETITEMS"):
            pairs = self._pop_values(2 if name == "SETITEM" else None)
            _set_items(_get_container(stack[-1], "table", PickledDict), pairs)
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self._pop_values(1 if name == "APPEND" else None)
            _get_container(stack[-1], "items", PickledList).extend(values)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(
                PickledObject(
                    ".".join(argument.split(" ") if argument else self._pop_values(2))[: limits.MAX_NAME_LENGTH]
                )
            )
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            function, args, *_ = self._pop_values(3 if name == "NEWOBJ_EX" else 2)
            stack.append(PickledObject(function.name, args))
        elif name == "OBJ":
            function, *args = self._pop_values()
            stack.append(PickledObject(function.name, PickledList(args)))
        elif name == "INST":
            stack.append(PickledObject(argument.replace(" ", "."), self._pop_values()))
        elif name == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], PickledObject):
                stack[-1].state = state
                self._file.position = self._stream.tell()
                self._on_build(stack[-1], self._file)
                self._stream.seek(self._file.position)
        elif name == "BINPERSID":
            stack.append(self._load_persistent(stack.pop()))
        else:
            raise FormatError(f"The pickle uses the opcode {name}, which is not supported.")

    def _pop_values(self, count: int | None = None) -> PickledList:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise FormatError("The pickle is corrupt: stack underflow.")
        values = PickledList(self._stack[start:])
        del self._stack[start:]
        return values


def _get_container(target: Any, field: str, container_type: type) -> Any:
    """`target` if it is a `container_type`, or else its attribute `field`, created on first use."""
    if isinstance(target, container_type):
        return target
    if getattr(target, field) is None:
        setattr(target, field, container_type())
    return getattr(target, field)


def _set_items(table: PickledDict, pairs: PickledList) -> PickledDict:
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        is_simple_key = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**64)
        table[str(key) if is_simple_key else f"item{len(table)}"] = value
    return table
