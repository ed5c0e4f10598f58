"""Read a pickle as plain data. Nothing that it names is imported or called.

Every object becomes a `Record` of its class's name, its arguments and its state. Readers then accept only the
names that they list.
"""

import io
import math
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError
from twinrl.core.ops import Array

MAX_OPERATIONS = 1_000_000

_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "STRING",
    "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES",
    "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}


@dataclass(eq=False, repr=False)
class Record:
    """A class or function by its dotted name; or, with `args`, what calling it would have made."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        # cloudpickle stores a class from a script whole, with its name as the second argument.
        if self.name.endswith("._make_skeleton_class") and self.args and isinstance(self.args[1], str):
            return self.args[1][:200]
        if self.name.endswith("._class_setstate") and self.args and isinstance(self.args[0], Record):
            return repr(self.args[0])
        return self.name[:200]


def read_pickle(data: bytes | io.BytesIO) -> Any:
    """Return the first pickle in `data`, as plain values and `Record`s. A stream is left just after it."""
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > MAX_OPERATIONS:
            raise FormatError(f"a pickle has more than {MAX_OPERATIONS:,} operations, which is the limit.")
        machine.run(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """The pickle format's stack machine, with a `Record` in the place of every import and call."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def pop(self, count: int | None = None) -> list[Any]:
        """Remove and return the top `count` values, or else those since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError("the pickle is damaged: it reads from an empty stack")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def run(self, name: str, argument: Any) -> None:
        """Carry out the operation `name`."""
        match name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "POP" | "POP_MARK":
                self.pop(1 if name == "POP" else None)
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.pop(1 if name == "APPEND" else None)
                if isinstance(self.stack[-1], list):
                    self.stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                pairs = _as_dict(self.pop(2 if name == "SETITEM" else None))
                mapping(self.stack[-1], any_class=True).update(pairs)
            case "BUILD":
                (state,) = self.pop(1)
                self.stack[-1].state = state
            case _:
                value = self.make(name, argument)
                self.stack.append(value)

    def make(self, name: str, argument: Any) -> Any:
        """Return the value that the operation `name` pushes."""
        match name:
            case _ if name in _LITERALS:
                return argument
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                return self.pop(0 if name.startswith("EMPTY") else None)
            case "EMPTY_DICT" | "DICT":
                return _as_dict(self.pop(0 if name == "EMPTY_DICT" else None))
            case _ if name in _TUPLE_SIZES:
                return tuple(self.pop(_TUPLE_SIZES[name]))
            case "GLOBAL" | "STACK_GLOBAL":
                return Record(".".join(argument.split(" ") if name == "GLOBAL" else self.pop(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self.pop(3 if name == "NEWOBJ_EX" else 2)
                return Record(function.name, tuple(arguments))
            case "BINPERSID":
                return Record("persistent", tuple(self.pop(1)[0]))
        raise FormatError(f"a pickle uses the operation {name}, which is not allowed.")


def _as_dict(flat: list[Any]) -> dict[Any, Any]:
    """Pair up alternating keys and values. A nested key is dropped: hashing it can take for ever."""
    return {
        key: value
        for key, value in zip(flat[::2], flat[1::2], strict=True)
        if isinstance(key, str | int | None)
    }


def mapping(value: object, any_class: bool = False) -> dict[Any, Any]:
    """Return the items of a dict or an `OrderedDict`; with `any_class`, those of any `Record`."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Record) and (any_class or value.name == "collections.OrderedDict"):
        return value.items
    raise not_allowed(value, "a dict")


def not_allowed(value: object, expected: str) -> FormatError:
    """Return the error for finding `value` where `expected`, such as "a dict", belongs."""
    found = repr(value) if isinstance(value, Record) else type(value).__name__
    return FormatError(f"expected {expected}, found {found}, which is not on the list of what may be read.")


def dtype(value: object) -> np.dtype[Any]:
    """Return the NumPy dtype that a record describes. Only those of plain numbers are allowed."""
    if (
        isinstance(value, Record)
        and value.name == "numpy.dtype"
        and value.args
        and isinstance(value.args[0], str)
        and re.fullmatch("b1|[fiu][1248]", value.args[0])
    ):
        found = np.dtype(value.args[0])
        return found.newbyteorder(">") if value.state and value.state[1] == ">" else found
    raise not_allowed(value, "a dtype of numbers")


def array(value: object) -> Array:
    """Return the array for a number, a flat list of numbers, or the record of a NumPy scalar or array."""
    if isinstance(value, int | float):
        return np.asarray(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return np.asarray(value)
    if isinstance(value, list | tuple) and all(isinstance(item, Record) for item in value):
        return np.asarray([array(item).item() for item in value])
    if not isinstance(value, Record):
        raise not_allowed(value, "an array")

    data, number_type, shape, order = _array_arguments(value)
    if isinstance(data, Record) and data.name == "_codecs.encode" and data.args:  # Bytes, in protocol 2.
        data = data.args[0].encode("latin1")
    flat = np.frombuffer(data, dtype(number_type))
    if flat.size != math.prod(map(int, shape)):
        raise FormatError("an array's data does not fit its shape.")
    shaped: Array = flat.reshape(shape, order=order)
    return shaped.astype(flat.dtype.newbyteorder("="))


def _array_arguments(record: Record) -> tuple[Any, ...]:
    """Return the data, dtype, shape and memory order, from any of the ways in which NumPy pickles them."""
    match record.name.replace("numpy._core.", "numpy.core."):
        case "numpy.core.multiarray.scalar":
            number_type, data = record.args or ()
            return data, number_type, (), "C"
        case "numpy.core.multiarray._reconstruct":
            _, shape, number_type, is_fortran, data = record.state
            return data, number_type, shape, "F" if is_fortran else "C"
        case "numpy.core.numeric._frombuffer":
            return record.args or ()
    raise not_allowed(record, "an array")
