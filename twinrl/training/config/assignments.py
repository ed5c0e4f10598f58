"""`--set KEY=VALUE`: change one value of a config, at any depth."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from twinrl.core.errors import InputError, SpecError
from twinrl.core.specs.documents import MAX_DEPTH, read_value, truth_of
from twinrl.core.specs.options import canonical_word
from twinrl.core.specs.registry import loose

WriteOut = Callable[[tuple[str, ...], Any], Any]
"""`write_out(path, value)` returns the keys and values that a short form, or a key that is left out, stands for."""


class Assignment(NamedTuple):
    """A value for the key at `path`. Past the first, its words are as typed, since some are the user's own."""

    path: tuple[str, ...]
    value: Any

    @classmethod
    def parse(cls, text: str) -> "Assignment":
        key, sign, value = text.partition("=")
        path = tuple(word.strip() for word in key.split("."))
        if not sign or not all(path):
            raise InputError(
                f"--set takes KEY=VALUE, as in --set algorithm.gamma=0.9, but got {text!r:.200}."
            )
        if len(path) > MAX_DEPTH:
            raise InputError(f"--set: a key is nested more than {MAX_DEPTH} levels deep, which is the limit.")
        if not value.strip():
            raise InputError(f"--set {key}: has no value. To turn a setting off, write null.")
        return cls((canonical_word(path[0]), *path[1:]), read_value(value, f"--set {key}"))

    @property
    def key(self) -> str:
        """The key at the config's top level."""
        return self.path[0]

    @property
    def words(self) -> tuple[str, ...]:
        """The path, as the code spells keys."""
        return tuple(map(canonical_word, self.path))

    def under(self, key: str) -> "Assignment":
        """Return the same assignment one level down, under `key`."""
        return Assignment((key, *self.path), self.value)

    def apply(self, config: Mapping[str, Any], write_out: WriteOut) -> dict[str, Any]:
        """Return a copy of `config` with this value in it."""
        changed: dict[str, Any] = self._assign(config, 0, write_out)
        return changed

    def _assign(self, container: Any, depth: int, write_out: WriteOut) -> Any:
        if depth == len(self.path):
            return self.value
        word = self.path[depth]
        if not isinstance(container, Mapping | list | tuple):
            container = write_out(self.words[:depth], truth_of(container))
        if isinstance(container, list | tuple):
            if not (word.isdecimal() and int(word) < len(container)):
                raise self._refusal(depth, f"is a list of {len(container)}, whose entries count from 0")
            entries = list(container)
            entries[int(word)] = self._assign(entries[int(word)], depth + 1, write_out)
            return entries
        if not isinstance(container, Mapping):
            raise self._refusal(depth, f"is {container!r:.80}, which has no keys. Set it as a whole")

        spellings = (key for key in container if canonical_word(key) == canonical_word(word))
        key = word if word in container else next(spellings, word)
        is_a_type = self.words[depth:] == ("type",)
        if is_a_type and loose(str(container.get(key, self.value))) != loose(str(self.value)):
            return {key: self.value}  # The other keys were options of the former type.
        return {**container, key: self._assign(container.get(key), depth + 1, write_out)}

    def _refusal(self, depth: int, cause: str) -> SpecError:
        return SpecError(f"--set {'.'.join(self.path)}: {'.'.join(self.path[:depth])} {cause}.")


def parse_assignments(texts: Iterable[str] | None, flags: Mapping[str, Any]) -> list[Assignment]:
    """Return the values of `--set`. One is refused if its key is also among `flags`, with a value other than None."""
    assignments = [Assignment.parse(text) for text in texts or ()]
    for each in assignments:
        if len(each.path) == 1 and flags.get(each.key) is not None:
            raise InputError(f"{each.key} is given twice, by its own flag and by --set. Keep one.")
    return assignments
