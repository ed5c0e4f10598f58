"""Pieces of a model that a spec selects by `type`, and the names that they go by."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import PlainSerializer, PlainValidator

from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.specs.options import Options

T = TypeVar("T")
C = TypeVar("C", bound=type)


def loose(name: str) -> str:
    """What is left of a name when letter case and separators do not count."""
    return name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


class Registry(Generic[T]):
    """The classes of one kind of piece, by name."""

    def __init__(
        self,
        kind: str,
        register: str | None = None,
        reserved: Iterable[str] = (),
        also_suggest: Iterable[str] = (),
    ) -> None:
        """Start with no classes.

        Args:
            kind: What messages call such a piece, such as "layer".
            register: The name of the public function that registers a user's own, if there is one.
            reserved: Words that mean something else in the place of such a piece.
            also_suggest: Words that are offered for a misspelt name, besides the registered names.
        """
        self.kind = kind
        self._register = register
        self._reserved = frozenset(reserved)
        self._also_suggest = tuple(also_suggest)
        self.base: type[Any] = object
        self.builtin: dict[str, type[T]] = {}
        self.spellings: list[str] = []
        """The built-in names, and their aliases."""
        self._classes: dict[str, type[T]] = {}
        self._names: dict[type[T], str] = {}

    def register(self, name: str, *aliases: str) -> Callable[[C], C]:
        """A decorator for twinrl's own pieces."""

        def add(cls: C) -> C:
            self.builtin[name], self._names[cls] = cls, name
            self.spellings += [name, *aliases]
            self._classes.update({loose(spelling): cls for spelling in (name, *aliases)})
            return cls

        return add

    def add(self, name: str, cls: type[T]) -> None:
        """Register a user's class. A later one replaces it, as when a notebook's cell runs again."""
        if not isinstance(name, str) or not loose(name):
            raise InputTypeError(f"the {self.kind}'s name must be text, got {name!r}.")
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            raise InputTypeError(
                f"{name}: expected a subclass of twinrl.{self.base.__name__}, got {cls!r:.100}. "
                "To use a torch module or a Keras layer, call `scope.native` in such a subclass."
            )
        if self._is_builtin(name) or cls in self.builtin.values():
            raise InputError(
                f"{name!r} is taken by a built-in {self.kind}. Register a subclass, by a new name."
            )
        for option in getattr(cls, "Options", cls).model_fields:  # type: ignore[union-attr]
            if option == "type" or hasattr(getattr(self.base, "Options", self.base), option):
                raise InputError(
                    f"{cls.__name__}: twinrl needs the name {option!r} itself. Rename that option."
                )
        self._classes[loose(name)], self._names[cls] = cls, name

    def _is_builtin(self, name: str) -> bool:
        return loose(name) in self._reserved or self._classes.get(loose(name)) in self.builtin.values()

    def name_of(self, cls: type[T]) -> str:
        """A class that was passed directly goes by its own name, numbered if that is taken, so that it loads again."""
        if cls not in self._names:
            names = (
                cls.__name__ if count == 1 else f"{cls.__name__}_{count}" for count in itertools.count(1)
            )
            taken = self._reserved.union(self._classes)
            self.add(next(name for name in names if loose(name) not in taken), cls)
        return self._names[cls]

    def split(self, value: Any) -> tuple[type[T], dict[str, Any]]:
        """The class and the options in `{type: name or class, ...}`, or in a bare name or class."""
        if not isinstance(value, Mapping):
            value = {"type": value}
        keys = [key for key in value if isinstance(key, str) and loose(key) == "type"]
        if len(keys) != 1:
            raise ValueError(f"needs one `type`. {suggest('', self.builtin)}")
        chosen, options = value[keys[0]], {key: item for key, item in value.items() if key != keys[0]}
        if isinstance(chosen, type):
            self.name_of(chosen)
            return chosen, options
        if not isinstance(chosen, str):
            raise ValueError(f"expected the {self.kind}'s name, or {{type: name, ...}}, got {chosen!r:.80}.")
        if loose(chosen) not in self._classes:
            known = [*self._names.values(), *self._also_suggest]
            raise ValueError(f"unknown {self.kind} {chosen!r}. {suggest(chosen, known)}{self._how(chosen)}")
        return self._classes[loose(chosen)], options

    def _how(self, name: str) -> str:
        if self._register is None:
            return ""
        return (
            f" If it is your own, call twinrl.{self._register}({name!r}, ...) first; "
            "on the command line, pass --import MODULE."
        )


class Piece(Options):
    """A part of a spec whose class also builds it. Its fields are its options."""

    registry: ClassVar[Registry[Any]]

    @property
    def type(self) -> str:
        return self.registry.name_of(self.__class__)

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **super().to_dict()}

    @classmethod
    def choose(cls, value: Any) -> Any:
        """The piece that a spec's entry stands for."""
        if isinstance(value, cls):
            cls.registry.name_of(value.__class__)
            return value
        chosen, options = cls.registry.split(value)
        return chosen.model_validate(options)


AsDict = PlainSerializer(lambda piece: piece if isinstance(piece, str) else piece.to_dict())


def chosen_by(choose: Callable[[Any], Any]) -> PlainValidator:
    """With `AsDict`, annotates a field that holds a piece."""
    return PlainValidator(lambda value: choose(value))


def check_built(piece: Piece, result: Any, second: str, convert: Callable[[Any], T]) -> tuple[Any, T]:
    """What a user's `build` returned: a function, then `second`, which `convert` takes or raises for."""
    with contextlib.suppress(TypeError, ValueError):
        forward, described = result
        if callable(forward):
            return forward, convert(described)
    name = type(piece).__name__
    raise SpecError(f"{name}.build must return a function of (call, x) and {second}, got {result!r:.150}.")
