"""Pieces of a model that a spec selects by `type`, and the names that they go by."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import PlainSerializer, PlainValidator

from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.specs.options import Options

T = TypeVar("T")
C = TypeVar("C", bound=type)


def loose(name: str) -> str:
    """Return what is left of a name when letter case and separators do not count."""
    return name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


class Registry(Generic[T]):
    """The classes of one kind of piece, by name.

    Attributes:
        base: The class that every piece of this kind derives from.
        builtin: twinrl's own classes, by their main names.
        spellings: The built-in names, and their aliases.
    """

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
        self._classes: dict[str, type[T]] = {}
        self._names: dict[type[T], str] = {}

    def register(self, name: str, *aliases: str) -> Callable[[C], C]:
        """Return a class decorator that registers one of twinrl's own pieces as `name` and as each alias."""

        def add(cls: C) -> C:
            self.builtin[name] = cls
            self._names[cls] = name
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
        # A distribution keeps its options in an inner class. Every other piece is its own options.
        options: Any = getattr(cls, "Options", cls)
        base_options = getattr(self.base, "Options", self.base)
        for option in options.model_fields:
            if option == "type" or hasattr(base_options, option):
                raise InputError(
                    f"{cls.__name__}: twinrl needs the name {option!r} itself. Rename that option."
                )
        self._classes[loose(name)] = cls
        self._names[cls] = name

    def _is_builtin(self, name: str) -> bool:
        return loose(name) in self._reserved or self._classes.get(loose(name)) in self.builtin.values()

    def name_of(self, cls: type[T]) -> str:
        """Return the name that `cls` is saved by.

        A class that a spec gave directly is registered now under its own name, numbered if that is taken.
        """
        if cls not in self._names:
            taken = self._reserved.union(self._classes)
            numbered = (f"{cls.__name__}_{number}" for number in itertools.count(2))
            names = itertools.chain([cls.__name__], numbered)
            self.add(next(name for name in names if loose(name) not in taken), cls)
        return self._names[cls]

    def split(self, value: object) -> tuple[type[T], dict[str, Any]]:
        """Return the class and the options in `{type: name or class, ...}`, or in a bare name or class."""
        entry = value if isinstance(value, Mapping) else {"type": value}
        type_keys = [key for key in entry if isinstance(key, str) and loose(key) == "type"]
        if len(type_keys) != 1:
            raise ValueError(f"needs one `type`. {suggest('', self.builtin)}")
        options = dict(entry)
        chosen = options.pop(type_keys[0])
        if isinstance(chosen, type):
            self.name_of(chosen)  # Registers it, if it is new.
            return chosen, options
        if not isinstance(chosen, str):
            raise ValueError(f"expected the {self.kind}'s name, or {{type: name, ...}}, got {chosen!r:.80}.")
        if loose(chosen) not in self._classes:
            suggestion = suggest(chosen, [*self._names.values(), *self._also_suggest])
            raise ValueError(f"unknown {self.kind} {chosen!r}. {suggestion}{self._how_to_register(chosen)}")
        return self._classes[loose(chosen)], options

    def _how_to_register(self, name: str) -> str:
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
        """The name that a spec selects it by."""
        return self.registry.name_of(self.__class__)

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **super().to_dict()}

    @classmethod
    def choose(cls, value: object) -> Self:
        """Return the validated piece that a spec's entry stands for: a name, a class, a mapping or a piece."""
        if isinstance(value, cls):
            cls.registry.name_of(value.__class__)  # Registers it, if it is new.
            return value
        chosen, options = cls.registry.split(value)
        piece: Self = chosen.model_validate(options)
        return piece


AsDict = PlainSerializer(lambda piece: piece if isinstance(piece, str) else piece.to_dict())
"""Annotates a field that holds a piece, so that the piece is written with its `type`."""


def chosen_by(choose: Callable[[Any], object]) -> PlainValidator:
    """Return the annotation for a field whose piece is `choose(entry)`. It goes with `AsDict`."""
    return PlainValidator(lambda value: choose(value))


def check_built(
    piece: Piece, result: Any, description: str, convert: Callable[[Any], T]
) -> tuple[Callable[..., Any], T]:
    """Return the two things that a piece's `build` must give, or raise a `SpecError` that says what they are.

    Args:
        piece: The piece that was built.
        result: What its `build` returned: a forward function, and something that describes the output.
        description: What an error calls the second, such as "its output's shape".
        convert: Checks and converts the second. It raises a `TypeError` or a `ValueError` for a wrong one.
    """
    with contextlib.suppress(TypeError, ValueError):
        forward, described = result
        if callable(forward):
            return forward, convert(described)
    name = type(piece).__name__
    raise SpecError(
        f"{name}.build must return a function of (call, x) and {description}, got {result!r:.150}."
    )
