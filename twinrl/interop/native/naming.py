"""Tell from their names which of a network's outputs are its scores, and in which order they go."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import InputError
from twinrl.core.graph.factors import Factors
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space

_SCORES = re.compile(r"(\w*_)?(logits?|probs|means?|mu|loc|q|q_values|dist_inputs)", re.IGNORECASE)
_FEATURES = ("features", "pooler_output")
_SPREAD = re.compile("std|sigma|scale", re.IGNORECASE)
_VALUE = re.compile(r"v|vf|critic|baseline|.*value.*", re.IGNORECASE)


def _keys(name: str) -> tuple[str, ...]:
    """Return `("arm", "0")` for `output[arm][0]`."""
    return tuple(re.findall(r"\[(.*?)\]", name))


def word(name: str) -> str:
    """Return the last key in an output's name that is no position, or nothing if it has none."""
    return next((key for key in reversed(_keys(name)) if not key.isdigit()), "")


def named_value(widths: Mapping[str, int]) -> str | None:
    """Return the output that has one number for each row, and the name of a value."""
    return next((name for name, width in widths.items() if width == 1 and _VALUE.fullmatch(word(name))), None)


def _rank(name: str) -> int:
    """Logits and means come first, and their spread last."""
    return 0 if _SCORES.fullmatch(word(name)) else 2 if _SPREAD.search(word(name)) else 1


def score_names(network: str, widths: Mapping[str, int], factors: Factors | None) -> list[str]:
    """Return the outputs that hold the scores, in the order of the model's own.

    Args:
        network: What an error calls it.
        widths: How many numbers each of its outputs has for each row.
        factors: The action distribution's. None if the model has no head.
    """
    if factors is None:
        named = [name for name in widths if word(name) in _FEATURES]
        return named[:1] or _first_that_fit(network, widths, wanted=None)
    space = factors.layout.space
    sizes: dict[Path, int] = {}
    for factor in factors.factors:
        part = _named_part(space, factor.path)
        computed = [shape for name, shape in factor.shapes.items() if name not in factor.free]
        sizes[part] = sizes.get(part, 0) + sum(int(np.prod(shape)) for shape in computed)
    if len(sizes) == 1:
        return _first_that_fit(network, widths, sum(sizes.values()))

    owners = {name: _owner(name, list(sizes)) for name in widths}
    if not any(owners.values()):
        names = _first_that_fit(network, widths, sum(sizes.values()))
        if sum(bool(word(name)) for name in names) < 2:
            _refuse_unclear_order(network, space)
            return names
    names = []
    for part, size in sizes.items():
        own = {name: width for name, width in widths.items() if owners[name] == part}
        chosen = _first_that_fit(network, own, size) if own else []
        if sum(own[name] for name in chosen) != size:
            raise InputError(
                f"{network} gives {', '.join(widths):.300}, and {tree.dotted('action', part)} needs {size} numbers "
                "under its own key. Return a dict that has the keys of the action space."
            )
        names += chosen
    return names


def _first_that_fit(network: str, widths: Mapping[str, int], wanted: int | None) -> list[str]:
    """The scores may come in parts, such as the logits of each component, or means and then log-stds."""
    value = named_value(widths)
    candidates = sorted([name for name in widths if name != value] or widths, key=_rank)
    totals = np.cumsum([widths[name] for name in candidates]).tolist()
    count = totals.index(wanted) + 1 if wanted in totals else 1
    first, *others = candidates
    for other in others if count == 1 and word(first) else ():
        if word(other) and (_rank(other), widths[other]) == (_rank(first), widths[first]) and _rank(first):
            raise InputError(
                f"either of {network}'s {first} and {other} may be its scores. Name the right one `logits`, `mean` or "
                "`q_values`, or return it alone."
            )
    return candidates[:count]


def _named_part(space: Space, path: Path) -> Path:
    """Return `path` as far as its last key of a `Dict`. Below that, only positions tell the parts apart."""
    end = 0
    for depth, key in enumerate(path, 1):
        end = depth if isinstance(space, spaces.Dict) else end
        _, space = tree.find_child(space, key)
    return path[:end]


def _owner(name: str, parts: Sequence[Path]) -> Path | None:
    """Return the longest of `parts` whose keys stand in a row in an output's name."""
    keys = _keys(name)
    runs = {keys[start:end] for end in range(len(keys) + 1) for start in range(end)}
    return max((part for part in parts if tuple(map(str, part)) in runs), key=len, default=None)


def _dicts_in(space: Space) -> Iterator[spaces.Dict]:
    if isinstance(space, spaces.Dict):
        yield space
    for _, part in tree.children(space) or ():
        yield from _dicts_in(part)


def _refuse_unclear_order(network: str, space: Space) -> None:
    for each in _dicts_in(space):
        if list(each.keys()) != tree.sorted_keys(each.keys()):
            raise InputError(
                f"{network}'s outputs have no names, so they may follow the action's keys in their own order "
                f"({', '.join(map(str, each.keys())):.200}) or sorted. Return a dict that has those keys."
            )
