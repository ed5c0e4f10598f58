"""Places in a spec, as weights are named by them and as errors report them."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

from twinrl.core.errors import InputError, InputTypeError, SpecError
from twinrl.core.specs.options import format_place

Place: TypeAlias = tuple[str | int, ...]
"""The keys and list positions that lead to an entry of a spec, such as `("encoder", "filters", 2)`."""


def within(name: str, part: str) -> bool:
    """Return whether the canonical `name` is `part`, or lies inside it."""
    return name == part or name.startswith(f"{part}.")


class PlacedError(SpecError):
    """A `SpecError` that holds its place and its `cause` apart, so that outer keys can be put before it."""

    keys: Place = ()
    cause = ""


@contextlib.contextmanager
def at(*keys: str | int) -> Iterator[None]:
    """Put `keys` before the place of any `SpecError` raised inside. A piece's misuse of its scope is one too."""
    try:
        yield
    except (SpecError, InputError, InputTypeError) as error:
        cause = str(error)
        if isinstance(error, PlacedError):
            keys = (*keys, *error.keys)
            cause = error.cause
        placed = PlacedError(f"{format_place(keys)}: {cause}" if keys else cause)
        placed.keys = keys
        placed.cause = cause
        raise placed from None
