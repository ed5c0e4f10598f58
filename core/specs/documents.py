"""Read the YAML and JSON that people write, within stated limits."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode

from twinrl.core.errors import SpecError
from twinrl.core.files import read_bytes
from twinrl.core.text import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 100
MAX_VALUES = 100_000
_TRUTHS = {"yes": True, "on": True, "no": False, "off": False}


class BareWord(str):
    """A `yes`, `no`, `on` or `off` without quotes in YAML. Only what takes it can tell a switch from a label."""


def truth_of(value: Any) -> Any:
    """Return the truth value that `yes`, `no`, `on` or `off` stands for. Other values pass through."""
    return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value


class _Constructor(SafeConstructor):
    def construct_text(self, node: ScalarNode) -> str:
        text: str = self.construct_yaml_str(node)
        return BareWord(text) if not node.style and text.lower() in _TRUTHS else text


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)


def check_limits(document: object, name: str) -> None:
    """Refuse a document that is too deep or too large. An alias counts each time that it is used."""
    pending = [(document, 1)]
    count = 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            count += len(value)
            _check_size(name, depth, count)
            children = value.values() if isinstance(value, Mapping) else value
            pending.extend((child, depth + 1) for child in children)


def _check_size(name: str, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise SpecError(f"{name}: nested more than {MAX_DEPTH} levels deep, which is the limit.")
    if count > MAX_VALUES:
        raise SpecError(f"{name}: more than {MAX_VALUES:,} values with aliases expanded, which is the limit.")


def read_document(path: str | os.PathLike[str]) -> Any:
    """Return the plain values in a YAML 1.2 or JSON file. An empty file gives None."""
    name = os.fspath(path)
    text = decode_text(read_bytes(os.path.expanduser(path), MAX_BYTES))
    try:
        document = _parse_json(text, name)
    except json.JSONDecodeError as error:
        if Path(path).suffix.lower() == ".json":
            raise SpecError(f"{name}: line {error.lineno}: not valid JSON: {error.msg}.") from None
        # Text copied from a web page has no-break spaces where YAML needs plain ones.
        document = _parse_yaml(text.replace("\u00a0", " "), name)
    check_limits(document, name)
    return document


def read_value(text: str, name: str) -> Any:
    """Return the plain value that some YAML text stands for. `name` is what an error calls it."""
    value = _parse_yaml(text, name)
    check_limits(value, name)
    return value


def read_mapping(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Return the keys and values in a YAML or JSON file. An empty file gives an empty dict."""
    document = read_document(path)
    if not isinstance(document, dict | None):
        raise SpecError(f"{os.fspath(path)}: expected keys and values, got {document!r:.80}.")
    return document or {}


def _parse_json(text: str, name: str) -> Any:
    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise SpecError(f"{name}: the key {key!r} is given twice.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except RecursionError:
        return _check_size(name, MAX_DEPTH + 1, 0)
    except (SpecError, json.JSONDecodeError):
        raise
    except ValueError as error:  # An integer of thousands of digits.
        raise SpecError(f"{name}: {error}") from None


def _parse_yaml(text: str, name: str) -> Any:
    try:
        _measure_yaml(text, name)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        with warnings.catch_warnings(action="ignore"):  # Such as for an anchor used again, which YAML allows.
            return yaml.load(text)
    except SpecError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}: line {mark.line + 1}" if mark else name
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        if isinstance(error, DuplicateKeyError):
            key = problem.partition(" with value")[0].removeprefix("found duplicate key ")
            raise SpecError(f"{where}: the key {key} is given twice.") from None
        is_at_a_tab = mark is not None and text.startswith("\t", mark.index)
        hint = " Indent with spaces, not tabs." if is_at_a_tab else ""
        raise SpecError(f"{where}: not valid YAML: {problem}.{hint}") from None


def _measure_yaml(text: str, name: str) -> None:
    """Apply the limits to the stream of events, before anything is built from it."""
    open_nodes: list[tuple[str | None, int]] = []
    size_by_anchor: dict[str | None, int] = {}
    count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_at_start = open_nodes.pop()
            size_by_anchor[anchor] = count - count_at_start
        is_alias = isinstance(event, events.AliasEvent)
        count += size_by_anchor.get(event.anchor, 1) if is_alias else 1
        _check_size(name, len(open_nodes), count)
