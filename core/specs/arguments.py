"""Check a public function's plain arguments by their annotations, as a spec's keys are checked."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin

from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError

from twinrl.core.errors import InputError, InputTypeError, suggest
from twinrl.core.specs.options import explain

P = ParamSpec("P")
R = TypeVar("R")


def _path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise TypeError(f"expected a path, got {value!r:.80}.")
    # An unset shell variable gives an empty path, which would mean the working folder.
    if not text or "\0" in text:
        raise ValueError(f"expected a path, got {text!r:.80}.")
    return os.path.expanduser(text)


PathName = Annotated[str | os.PathLike[str], PlainValidator(_path)]
# `checked` validates what is `Annotated`, whatever the annotation says.
Flag = Annotated[bool, "checked"]
Text = Annotated[str, "checked"]


def flag(name: str, value: object) -> bool:
    """Return the switch `value` as a bool, after a check that is fast enough for every step.

    A state or a mask that is passed in its place would otherwise count as true.
    """
    if value is None or isinstance(value, int) or getattr(value, "shape", None) == ():
        return bool(value)
    raise InputTypeError(f"{name}: expected True or False, got {value!r:.80}.")


def _is_checked(annotation: object) -> bool:
    return get_origin(annotation) is Annotated or any(map(_is_checked, get_args(annotation)))


def _validate(name: str, adapter: TypeAdapter[Any], value: object) -> object:
    try:
        return adapter.validate_python(value)
    except TypeError as error:
        raise InputTypeError(f"{name}: {error}") from None
    except ValidationError as error:
        is_wrong_type = error.errors()[0]["type"].endswith("_type")
        kind = InputTypeError if is_wrong_type else InputError
        raise kind(f"{name}: {explain(error)}") from None


def _hint_for_unknown_keyword(
    signature: inspect.Signature, args: tuple[object, ...], kwargs: dict[str, object]
) -> str:
    """Return a suggestion if an unknown keyword is all that is wrong with a call, and else nothing."""
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    try:
        signature.bind(*args, **known)
    except TypeError:
        return ""
    unknown = next(name for name in kwargs if name not in known)
    return f" {suggest(unknown, set(signature.parameters) - {'self'})}"


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to validate each argument that is `Annotated`, such as a `Size` or a `PathName | None`.

    It costs some microseconds, so it is not for what runs at every step.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters

    @functools.cache
    def adapter(name: str) -> TypeAdapter[Any] | None:
        annotation = parameters[name].annotation
        if not _is_checked(annotation):
            return None
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = _hint_for_unknown_keyword(signature, args, kwargs)
            raise InputTypeError(f"{function.__qualname__}: {error}.{hint}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if (validator := adapter(name)) is not None:
                bound.arguments[name] = _validate(name, validator, value)
        return function(*bound.args, **bound.kwargs)

    return call
