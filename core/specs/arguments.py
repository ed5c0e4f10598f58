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


def _path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise TypeError(f"expected a path, got {value!r:.80}.")
    # An unset shell variable gives an empty path, which would mean the working folder.
    if not text or "\0" in text:
        raise ValueError(f"expected a path, got {text!r:.80}.")
    return os.path.expanduser(text)


PathName = Annotated[str | os.PathLike[str], PlainValidator(_path)]
Flag = Annotated[bool, "checked"]
Text = Annotated[str, "checked"]


def flag(name: str, value: Any) -> bool:
    """A switch, checked fast. A state or a mask that is passed in its place would otherwise count as true."""
    if value is None or isinstance(value, int) or getattr(value, "shape", None) == ():
        return bool(value)
    raise InputTypeError(f"{name}: expected True or False, got {value!r:.80}.")


def _is_checked(annotation: Any) -> bool:
    return get_origin(annotation) is Annotated or any(map(_is_checked, get_args(annotation)))


def _validate(name: str, adapter: TypeAdapter[Any], value: Any) -> Any:
    try:
        return adapter.validate_python(value)
    except TypeError as error:
        raise InputTypeError(f"{name}: {error}") from None
    except ValidationError as error:
        kind = InputTypeError if error.errors()[0]["type"].endswith("_type") else InputError
        raise kind(f"{name}: {explain(error)}") from None


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Validate each argument whose annotation is `Annotated`, such as `Size` or `PathName | None`.

    It costs some microseconds, so it is not for what runs at every step.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters

    @functools.cache
    def adapter(name: str) -> TypeAdapter[Any] | None:
        annotation, config = parameters[name].annotation, ConfigDict(arbitrary_types_allowed=True)
        return TypeAdapter(annotation, config=config) if _is_checked(annotation) else None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in parameters and repr(name) in str(error)]
            hint = f" {suggest(unknown[0], set(parameters) - {'self'})}" if unknown else ""
            raise InputTypeError(f"{function.__qualname__}: {error}.{hint}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if (found := adapter(name)) is not None:
                bound.arguments[name] = _validate(name, found, value)
        return function(*bound.args, **bound.kwargs)

    return call
