"""Parse the text that Python, NumPy, torch, TensorFlow or JAX prints for a vector or a map. No code is run."""

import ast
import json
import re
from typing import Any

_CONSTRUCTOR = r"(?:\w+\.)?(?:[aA]rray|[tT]ensor|OrderedDict|(?:float|u?int)\d+|bool_?|str_)"
ARRAY_CALL = rf"(?s)^(?:{_CONSTRUCTOR}\(.*\)|<tf\.Tensor: .*>)$"
"""Matches `array([1, 2])`, `tensor(0.5)` and their like."""
PRINTED_VALUE = rf"(?s)^(?:\[.*\]|\{{.*\}}|\(.*, .*\)|\(.*,\))$|{ARRAY_CALL.removeprefix('(?s)')}"
"""Also matches a list, a map and a tuple. An accountant's `(1,200)` is none of these."""

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_GAP_BETWEEN_ITEMS = re.compile(rf"""({_STRING}|[\w.\])])(\s+(?=[-+\w.\['"]))?""")
_KEYWORD_IN_BRACKETS = re.compile(r", grad_fn=<\w+>|^<tf\.Tensor: .*?numpy=|>$")
_NAMED_VALUES = {
    **dict.fromkeys(("nan", "NaN", "null"), None),
    **dict.fromkeys(("true", "True_"), True),
    **dict.fromkeys(("false", "False_"), False),
    "inf": float("inf"),
}


def _map_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} is given twice")
            seen.add(key)
    return mapping


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_map_with_unique_keys)
"""Refuses a repeated key, of which Python's own decoder would keep the last value."""


def parse_printed(text: str) -> Any:
    """Return the lists, maps and single values that `text` spells out.

    Args:
        text: JSON, a Python literal, or a printed array.

    Raises:
        ValueError: if `text` is none of these, or if the printer cut it short with `...`.
    """
    try:
        try:
            return JSON_DECODER.decode(text)
        except json.JSONDecodeError:
            return _parse_python(text)
    except (SyntaxError, RecursionError, MemoryError, TypeError) as error:
        raise ValueError(str(error)) from None


def _parse_python(text: str) -> Any:
    if re.fullmatch(r"\[[-+\d\s.eE]*\]", text):
        return [float(item) for item in text[1:-1].split()]
    text = _KEYWORD_IN_BRACKETS.sub("", text)
    # NumPy's `str` puts no commas between items.
    text = _GAP_BETWEEN_ITEMS.sub(lambda match: match[1] + (", " if match[2] else ""), text)
    return _evaluate(ast.parse(text, mode="eval").body)


def _evaluate(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value) if value is not Ellipsis:
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_evaluate(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_evaluate(key): _evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return +_evaluate(operand)
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in _NAMED_VALUES:
            return _NAMED_VALUES[name]
        case ast.Call(func=function, args=[content]) if re.fullmatch(_CONSTRUCTOR, ast.unparse(function)):
            value = _evaluate(content)
            return dict(value) if ast.unparse(function).endswith("OrderedDict") else value
    raise ValueError("not a printed list, map or number")
