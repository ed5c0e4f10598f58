"""Walk nested spaces, and the values that belong to them. A *leaf* is a space that has no parts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium import spaces

from twinrl.core.errors import InputError, SpecError, suggest
from twinrl.core.ops import Nest

Space: TypeAlias = spaces.Space[Any]
Path: TypeAlias = tuple[Any, ...]
"""The `Dict` keys and `Tuple` indices that lead to a part of a space."""
Key: TypeAlias = str | int | tuple[str | int, ...]
"""A part as a spec names it: a `Dict` key or a `Tuple` index; for a nested part, a list of them or a dotted name."""

MAX_DEPTH = 100
DEFAULT_MAX_LENGTH = 64


class Unread(spaces.Space[Any]):
    """Stands where a space is not read: a place in a `Tuple`, or an ignored leaf of a saved model."""

    def __init__(self, name: str = "Unread") -> None:
        super().__init__()
        self.name = name

    def contains(self, x: object) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Unread({self.name})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unread) and other.name == self.name


class Padded(spaces.Sequence):
    """A `Sequence` as a model holds it: `{"values": [batch, max_length, ...], "length": [batch]}`."""

    def __init__(self, feature_space: Space, max_length: int, stack: bool = False) -> None:
        super().__init__(feature_space, stack=stack)
        self.max_length = max_length


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """Return the keys and parts of a `Dict`, sorted by key, or of a `Tuple`. None for any other space."""
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    if isinstance(space, spaces.Dict):
        return [(key, space.spaces[key]) for key in sorted_keys(space.spaces)]
    return None


def sorted_keys(keys: Collection[Any]) -> list[Any]:
    """Return `keys` in order. Keys of mixed types are sorted as text."""
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=str)


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield each space that is read and has no parts, with its path. A `Sequence` counts as a leaf."""
    if len(path) > MAX_DEPTH:
        raise SpecError(f"the space is nested more than {MAX_DEPTH} levels deep, which is the limit.")
    parts = children(space)
    if parts is None and not isinstance(space, Unread):
        yield path, space
    for key, part in parts or ():
        yield from leaves(part, (*path, key))


def check_depth(space: Space) -> None:
    """Refuse a space that is nested too deep, before anything else recurses into it."""
    list(leaves(space))


def is_inside(path: Path, part: Path) -> bool:
    """Return whether `path` leads to `part`, or to something inside it."""
    return path[: len(part)] == part


def segment(key: object) -> str:
    """Return `key` as one word of a dotted name, with any dots in it escaped."""
    return str(key).replace("%", "%25").replace(".", "%2E") or "%"


def dotted(root: str, path: Path) -> str:
    """Return the name of the part at `path`, such as `obs.camera.left`."""
    return ".".join([root, *map(segment, path)])


def find_child(space: Space, key: object) -> tuple[Any, Space]:
    """Return the space's own key, and the part that `key` names. A key matches as text too, as JSON gives it."""
    parts = children(space)
    if parts is None:
        raise SpecError(f"{key!r} names a part, but the space is a {type(space).__name__}, which has none.")
    for index, (name, part) in enumerate(parts):
        is_negative_index = isinstance(space, spaces.Tuple) and str(key) == str(index - len(parts))
        if str(key) == str(name) or is_negative_index:
            return name, part
    raise SpecError(f"the space has no part {key!r}. {suggest(key, (name for name, _ in parts))}")


def find(space: Space, key: object) -> tuple[Path, Space]:
    """Return the path and the part that a key, an index, a list of them or a dotted name leads to."""
    own_keys = [str(name) for name, _ in children(space) or ()]
    if isinstance(key, str) and key not in own_keys:
        key = key.split(".")
    steps = key if isinstance(key, (list, tuple)) else [key]
    path = []
    for step in steps:
        name, space = find_child(space, step)
        path.append(name)
    return tuple(path), space


def select(space: Space, drop: Collection[Path], lengths: Mapping[Path, int], path: Path = ()) -> Space:
    """Return `space` less the parts at `drop`, with each `Sequence` padded to its entry in `lengths`."""
    if path in drop:
        return Unread()
    if isinstance(space, spaces.Sequence):
        element = select(space.feature_space, drop, lengths, (*path, "values"))
        max_length = lengths.get(path, getattr(space, "max_length", DEFAULT_MAX_LENGTH))
        return Padded(element, max_length, space.stack)
    parts = children(space)
    if parts is None:
        return space
    kept = [(key, select(part, drop, lengths, (*path, key))) for key, part in parts]
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([part for _, part in kept])
    return spaces.Dict([(key, part) for key, part in kept if (*path, key) not in drop])


def get(value: Nest, path: Path, root: str = "obs") -> Nest:
    """Return the part of a nested value at `path`. `root` is what an error calls the whole value."""
    for depth, key in enumerate(path):
        if isinstance(value, Mapping):
            found = key in value
        else:
            found = isinstance(key, int) and isinstance(value, Sequence) and key < len(value)
        if not found:
            wanted = f"a dict with the key {key!r}" if isinstance(key, str) else f"a tuple with an item {key}"
            has = f" with the keys {list(value)}" if isinstance(value, Mapping) else ""
            where = dotted(root, path[:depth])
            raise InputError(f"{where}: expected {wanted}, got a {type(value).__name__}{has}.")
        value = value[key]
    return value


def put(value: Nest, path: Path, part: Nest) -> Nest:
    """Return a copy of a nested value, or of a nested space, with `part` at `path`."""
    if not path:
        return part
    key = path[0]
    inner = put(value[key], path[1:], part)
    if isinstance(value, Mapping):
        items = [(name, inner if name == key else old) for name, old in value.items()]
        return spaces.Dict(items) if isinstance(value, spaces.Dict) else dict(items)
    parts = tuple(inner if index == key else old for index, old in enumerate(value))
    return spaces.Tuple(parts) if isinstance(value, spaces.Tuple) else parts
