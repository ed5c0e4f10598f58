"""Walk nested spaces, and the values that belong to them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium import spaces

from twinrl.core.errors import InputError, SpecError, suggest

Space: TypeAlias = spaces.Space[Any]
Path: TypeAlias = tuple[Any, ...]

MAX_DEPTH = 100
DEFAULT_MAX_LENGTH = 64


class Unread(spaces.Space[Any]):
    """Stands where a space is not read: a place in a `Tuple`, or an ignored leaf of a saved model."""

    def __init__(self, name: str = "Unread") -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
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
    """The parts of a `Dict`, in sorted key order, or of a `Tuple`. None for any other space."""
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    if isinstance(space, spaces.Dict):
        return [(key, space.spaces[key]) for key in sorted_keys(space.spaces)]
    return None


def sorted_keys(keys: Collection[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=str)


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Each space that is read and has no parts, with its path. A `Sequence` counts as a leaf."""
    if len(path) > MAX_DEPTH:
        raise SpecError(f"the space is nested more than {MAX_DEPTH} levels deep, which is the limit.")
    parts = children(space)
    if parts is None and not isinstance(space, Unread):
        yield path, space
    for key, part in parts or ():
        yield from leaves(part, (*path, key))


def segment(key: Any) -> str:
    """A key as one part of a dotted name."""
    return str(key).replace("%", "%25").replace(".", "%2E") or "%"


def dotted(root: str, path: Path) -> str:
    return ".".join([root, *map(segment, path)])


def find_child(space: Space, key: Any) -> tuple[Any, Space]:
    """The true key and the part that `key` names. JSON turns every key into text, so text matches too."""
    parts = children(space)
    if parts is None:
        raise SpecError(f"{key!r} names a part, but the space is a {type(space).__name__}, which has none.")
    for index, (name, part) in enumerate(parts):
        if str(key) == str(name) or (isinstance(space, spaces.Tuple) and str(key) == str(index - len(parts))):
            return name, part
    raise SpecError(f"the space has no part {key!r}. {suggest(key, (name for name, _ in parts))}")


def find(space: Space, key: Any) -> tuple[Path, Space]:
    """The path and the part that a key, an index, a list of them or a dotted name leads to."""
    if isinstance(key, str) and key not in (str(name) for name, _ in children(space) or ()):
        key = key.split(".")
    path = []
    for step in key if isinstance(key, (list, tuple)) else [key]:
        name, space = find_child(space, step)
        path.append(name)
    return tuple(path), space


def select(space: Space, drop: Collection[Path], lengths: Mapping[Path, int], path: Path = ()) -> Space:
    """`space` less the parts at `drop`, with each `Sequence` padded to its entry in `lengths`."""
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


def get(value: Any, path: Path, root: str = "obs") -> Any:
    """The part of a nested value at `path`."""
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


def put(value: Any, path: Path, part: Any) -> Any:
    """A copy of a nested value, or of a nested space, with `part` at `path`."""
    if not path:
        return part
    key, inner = path[0], put(value[path[0]], path[1:], part)
    if isinstance(value, Mapping):
        items = [(name, inner if name == key else old) for name, old in value.items()]
        return spaces.Dict(items) if isinstance(value, spaces.Dict) else dict(items)
    parts = tuple(inner if index == key else old for index, old in enumerate(value))
    return spaces.Tuple(parts) if isinstance(value, spaces.Tuple) else parts
