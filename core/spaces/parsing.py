"""A space from the text of its constructor's call, such as `Box(-1, 1, (4,))`. The text is parsed, never run."""

import ast
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError, suggest
from twinrl.core.spaces.field import MAX_WIDTH
from twinrl.core.spaces.tree import Space

_DTYPES = ("bool", "uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_WORDS: dict[str, object] = {"inf": math.inf} | {name: np.dtype(name).type for name in _DTYPES}
_EXAMPLE = "Box(-1, 1, (4,)), Discrete(3) or Dict(image=Box(0, 255, (64, 64, 3), uint8), task=Discrete(2))"


def parse_space(text: str, name: str) -> Space:
    """Return the space that `text` describes. `name` is what an error calls the text, such as a flag."""
    try:
        space = _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        space = None
    except (ValueError, TypeError, AssertionError, OverflowError) as error:  # Gymnasium raises any of these.
        raise InputError(f"{name}: {error!s:.300}") from None
    if not isinstance(space, spaces.Space):
        raise InputError(f"{name}: expected a space such as {_EXAMPLE}, got {text!r:.80}.")
    return space


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_value, items))
        case ast.Dict(keys, values):
            return _by_key([(_value(key), _value(value)) for key, value in zip(keys, values, strict=True)])
        case ast.Name(word) | ast.Attribute(attr=word):  # What comes before a dot, such as `np`, is not read.
            return _look_up(word, _WORDS, "word")
        case ast.Call(ast.Name(kind) | ast.Attribute(attr=kind), arguments, keywords):
            make = _look_up(kind, _CONSTRUCTORS, "space")
            return make(
                *map(_value, arguments), **_by_key([(each.arg, _value(each.value)) for each in keywords])
            )
    raise SyntaxError


def _by_key(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keyed = dict(pairs)
    if len(keyed) < len(pairs):
        raise ValueError("a key is given twice.")
    return keyed


def _look_up(word: str, known: dict[str, Any], kind: str) -> Any:
    for name, value in known.items():
        if name.lower() == word.lower():
            return value
    raise ValueError(f"unknown {kind} {word!r}. {suggest(word, known)}")


def _checked_shape(shape: Any) -> tuple[int, ...]:
    """Refuse a shape that is too large, before a space allocates its bounds."""
    sizes = shape if isinstance(shape, tuple) else (shape,)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"expected a shape of positive whole numbers, got {shape!r}.")
    if math.prod(sizes) > MAX_WIDTH:
        raise ValueError(f"a space of shape {sizes} is over the limit of {MAX_WIDTH:,} values.")
    return sizes


def _box(low: Any = -math.inf, high: Any = math.inf, shape: Any = None, dtype: Any = np.float32) -> Space:
    if shape is None and not (isinstance(low, tuple) or isinstance(high, tuple)):
        raise ValueError("a Box needs a shape after its bounds, as in Box(-1, 1, (4,)).")
    low, high = (np.array(bound, dtype) if isinstance(bound, tuple) else bound for bound in (low, high))
    return spaces.Box(low, high, None if shape is None else _checked_shape(shape), dtype)


def _multi_binary(n: Any) -> Space:
    _checked_shape(n)
    return spaces.MultiBinary(n)


def _dict(parts: Any = (), /, **named: Space) -> Space:
    return spaces.Dict(_by_key([*dict(parts).items(), *named.items()]))


def _tuple(*parts: Any) -> Space:
    """The parts may stand in brackets of their own, as the constructor takes them, or without, as it prints them."""
    is_bracketed = len(parts) == 1 and isinstance(parts[0], tuple)
    return spaces.Tuple(parts[0] if is_bracketed else parts)


_CONSTRUCTORS: dict[str, Callable[..., Space]] = {
    "Box": _box,
    "Discrete": spaces.Discrete,
    "MultiDiscrete": spaces.MultiDiscrete,
    "MultiBinary": _multi_binary,
    "Dict": _dict,
    "Tuple": _tuple,
    "Sequence": spaces.Sequence,
}
