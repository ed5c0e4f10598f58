"""YAML's `yes`, `no`, `on` and `off` among the options of an environment or a wrapper.

They are truth values, except where text is wanted: Norway's `no` stays a label.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from twinrl.core.specs.documents import BareWord, truth_of


def has_bare_words(value: Any) -> bool:
    """Return whether there is such a word anywhere inside `value`."""
    if isinstance(value, Mapping | list):
        return any(map(has_bare_words, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, BareWord)


def settled(value: Any, as_text: bool = False) -> Any:
    """Return `value` with each such word as a truth value, or as plain text. Among other text it is text too."""
    if isinstance(value, Mapping):
        return {str(key): settled(item, as_text) for key, item in value.items()}
    if isinstance(value, list):
        holds_labels = any(type(item) is str for item in value)
        return [settled(item, as_text or holds_labels) for item in value]
    if isinstance(value, BareWord):
        return str(value) if as_text else truth_of(value)
    return value


def settled_for(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as `function` wants them, going by each argument's annotation or else its default."""
    parameters: Mapping[str, inspect.Parameter] = {}
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters
    return {
        str(name): settled(value, name in parameters and _wants_text(parameters[name]))
        for name, value in options.items()
    }


def _wants_text(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is inspect.Parameter.empty:
        default = parameter.default
        return isinstance(default[0] if isinstance(default, list | tuple) and default else default, str)
    value_types = str(parameter.annotation).replace("[str, ", "[")
    return bool(re.search(r"\bstr\b|Literal\[['\"]", value_types)) and "bool" not in value_types
