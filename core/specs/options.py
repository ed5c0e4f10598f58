"""The base of every spec and config, and the translation of its errors into one message."""

import math
import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from twinrl.core.errors import InputTypeError, SpecError, suggest
from twinrl.core.specs.documents import check_limits, read_document, truth_of


def canonical_word(word: Any) -> Any:
    """Return a name in the form that the code uses: `Leaky-ReLU` is `leaky_relu`. Other values pass through."""
    if not isinstance(word, str):
        return word
    return word.strip().lower().replace("-", "_").replace(" ", "_")


def _as_number(value: object) -> object:
    """Refuse a truth value, which pydantic would take for 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    if isinstance(value, str) and "e" in value.lower():  # A YAML 1.1 reader leaves 1e5 as text.
        try:
            return float(value)
        except ValueError:
            return value
    return value


def text_keys(value: Any) -> Any:
    """Return a mapping, or a list by position, with its keys as text: JSON has no others."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return value
    keyed = {str(key): item for key, item in value.items()}
    if len(keyed) < len(value):
        raise ValueError("a key is given twice, once as a number and once as text.")
    return keyed


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, Integral) else value


AnyCase = BeforeValidator(canonical_word)
"""Annotates a `Literal` so that it takes any letter case."""
Integer = Annotated[int, BeforeValidator(_as_number)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_number)]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(ge=1)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_one_or_many)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


def as_shape(value: Any) -> tuple[int, ...]:
    """Return whole numbers of any type, or one alone, as a shape. Anything else raises a built-in error."""
    sizes = [value] if isinstance(value, Integral) else value
    return tuple(map(operator.index, sizes))


def format_place(keys: Sequence[str | int]) -> str:
    """Return a path into a document as text, such as `encoder.filters[2]`."""
    steps = [f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys]
    return "".join(steps).lstrip(".")


_NOT_A_KEY = re.compile(r"str|int|.*\[.*\]")
"""pydantic may end a place with the member of a union that it tried, or with `[key]`."""


def explain(error: ValidationError) -> str:
    """Return one message for a pydantic error: the place of the first thing that is wrong, and its cause."""
    first = error.errors(include_url=False)[0]
    if first["type"] == "value_error":
        cause = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        cause = "is required, and missing."
    else:
        wanted = first["msg"].replace("Input should be", "expected").replace("a valid tuple", "a list")
        cause = f"{wanted[0].lower()}{wanted[1:]}, got {first['input']!r:.80}."
    keys = list(first["loc"])
    if keys and _NOT_A_KEY.fullmatch(str(keys[-1])):
        keys.pop()
    where = format_place(keys)
    return f"{where}: {cause}" if where else cause


def _spell_infinities(value: Any) -> Any:
    """Return `value` with each infinity as text. JSON has none, and a float field reads the text back."""
    if isinstance(value, dict):
        return {key: _spell_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_infinities(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _none_if_off(value: Any) -> Any:
    return None if truth_of(value) is False else value


OrOff = BeforeValidator(_none_if_off)
"""Annotates a value that None turns off, so that `false`, `off` and `no` do too."""
Auto = Annotated[Literal["auto"], AnyCase]
"""Stands beside a setting's own type, where a run can choose the value."""
Switch = BeforeValidator(lambda value: {} if truth_of(value) is True else _none_if_off(value))
"""Annotates optional settings, so that `true` or `on` gives their defaults, and `false` or `off` none."""
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""Annotates a tuple of names, so that one name may stand without its brackets."""


def expecting(choices: str) -> WrapValidator:
    """Annotate a union, so that its error lists all the `choices`, and not only those of its first member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {choices}, got {value!r:.80}.") from None

    return WrapValidator(validate)


AutoOrFlag = Annotated[Auto | bool, expecting("auto, true or false")]


class Options(BaseModel):
    """Frozen, validated settings: a pydantic model that refuses unknown keys and suggests the nearest."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SpecError(explain(error)) from None

    # Tells pydantic to keep validating nested options itself, so that their errors keep their place.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: object) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError:
            raise SpecError(
                f"{name}: a spec is frozen. `replace({name}=...)` gives a changed copy."
            ) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise ValueError(f"expected keys and values, got {data!r:.80}.")
        known = keys_of(cls)
        clean = spelled(data, known)
        refuse_unknown_keys(clean, known)
        return clean

    @classmethod
    def read(cls, source: "Self | Mapping[str, Any] | str | os.PathLike[str]") -> Self:
        """Return the validated options in a mapping, or in the YAML or JSON file at a path."""
        if isinstance(source, cls):
            return source
        if isinstance(source, str | os.PathLike):
            data = read_document(source)
            prefix = f"{os.fspath(source)}: "
        elif isinstance(source, Mapping):
            check_limits(source, cls.__name__)
            data = source
            prefix = ""
        else:
            raise InputTypeError(
                f"expected a {cls.__name__}, a mapping or a file's path, got {type(source).__name__}."
            )
        try:
            return cls.model_validate({} if data is None else data)
        except ValidationError as error:
            raise SpecError(prefix + explain(error)) from None

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values, defaults included, that `read` takes back."""
        plain: dict[str, Any] = _spell_infinities(self.model_dump(mode="json", by_alias=True))
        return plain

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with some fields changed."""
        aliases = {name: field.alias for name, field in type(self).model_fields.items() if field.alias}
        return type(self)(
            **written_values(self) | {aliases.get(name, name): x for name, x in changes.items()}
        )

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy with these values for the fields that were left out."""
        return self.replace(**{name: x for name, x in defaults.items() if name not in self.model_fields_set})


def auto_or_off(cls: type[Options], keys: str) -> tuple[PlainValidator, PlainSerializer]:
    """Return the annotations of a setting that is `auto`, false, true or a `cls`. `keys` names its keys in an error."""

    def read(value: object) -> object:
        """One validator for all the forms, since a union would report each error several times."""
        if isinstance(value, cls | Mapping):
            return cls.model_validate(value)
        if canonical_word(value) == "auto":
            return "auto"
        is_on = False if value is None else truth_of(value)
        if not isinstance(is_on, bool):
            raise ValueError(f"expected auto, true, false, or {keys}, got {value!r:.80}.")
        return is_on and cls()

    return PlainValidator(read), PlainSerializer(
        lambda each: each.to_dict() if isinstance(each, cls) else each
    )


def keys_of(cls: type[Options]) -> list[str]:
    """Return the keys that a user may write for these options."""
    return [field.alias or name for name, field in cls.model_fields.items()]


def written_values(options: Options) -> dict[str, Any]:
    """Return the values that were given, and not left to their defaults, by their keys."""
    fields, given = type(options).model_fields, options.model_fields_set
    return {field.alias or name: getattr(options, name) for name, field in fields.items() if name in given}


def spelled(data: Mapping[Any, Any], known: Collection[str]) -> dict[str, Any]:
    """Return `data` with each of the `known` keys spelled as the code spells it. Other keys stay as they are."""
    clean: dict[str, Any] = {}
    for written, value in data.items():
        key = (
            canonical_word(written) if written not in known and canonical_word(written) in known else written
        )
        if key in clean:
            raise SpecError(f"the key {key!r} is given twice.")
        clean[key] = value
    return clean


def refuse_unknown_keys(data: Mapping[Any, Any], known: Collection[str]) -> None:
    """Raise a `SpecError` that suggests the nearest, if `data` has a key that is not among the `known`."""
    for key in data:
        if key not in known:
            raise SpecError(f"unknown key {key!r}. {suggest(canonical_word(key), known)}")
