"""Places in a spec, as weights are named by them and as errors report them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from twinrl.core.errors import InputError, InputTypeError, SpecError
from twinrl.core.specs.options import place


def within(name: str, part: str) -> bool:
    """Whether the canonical `name` is `part`, or lies inside it."""
    return name == part or name.startswith(f"{part}.")


class PlacedError(SpecError):
    """A `SpecError` that is collecting the keys which lead to it."""

    keys: tuple[Any, ...] = ()
    cause = ""


@contextlib.contextmanager
def at(*keys: Any) -> Iterator[None]:
    """Put `keys` before the place of any `SpecError` raised inside. A piece's misuse of its scope is one too."""
    try:
        yield
    except (SpecError, InputError, InputTypeError) as error:
        inner, cause = (error.keys, error.cause) if isinstance(error, PlacedError) else ((), str(error))
        placed = PlacedError(f"{place((*keys, *inner))}: {cause}")
        placed.keys, placed.cause = (*keys, *inner), cause
        raise placed from None
