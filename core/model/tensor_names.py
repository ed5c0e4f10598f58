"""The names of an exported file's tensors."""

import re
from collections import Counter

from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path


def state_name(key: str) -> str:
    """Return the name of the input that holds the entry `key` of the memory's state."""
    return _simple_name("state", (key,))


def noise_name(actions: Layout, path: Path) -> str:
    """Return the name of the input that holds the noise for the part of the `actions` at `path`."""
    for field in actions.fields:
        if field.path == path:
            return field_names(actions)[field.name].replace(actions.root, "noise", 1)
    return _simple_name("noise", path)


def field_names(layout: Layout) -> dict[str, str]:
    """Return, by field name, a name that every format accepts: lower-case ASCII letters, digits and underscores.

    Keys that would share a simple name are spelled exactly, so that none gets the name that another suggests.
    """
    simple = {field: _simple_name(layout.root, field.path) for field in layout.fields}
    uses = Counter(simple.values())
    return {
        field.name: name if uses[name] == 1 else _exact_name(layout.root, field.path)
        for field, name in simple.items()
    }


def _simple_name(root: str, path: Path) -> str:
    joined = "_".join([root, *map(str, path)])
    ascii_only = re.sub(r"[^\x00-\x7f]", _code_point, joined)
    return re.sub(r"[^a-z0-9]+", "_", ascii_only.lower()).rstrip("_")


def _exact_name(root: str, path: Path) -> str:
    keys = [re.sub("[^a-z0-9_]", _code_point, str(key)) for key in path]
    return f"{root}_{'__'.join(keys)}"


def _code_point(character: re.Match[str]) -> str:
    return f"u{ord(character[0]):04x}"
