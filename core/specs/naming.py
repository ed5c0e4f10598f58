"""Which piece a name means, when both twinrl and the user have one of that name.

The user's wins, and twinrl's is always `twinrl.NAME`. A saved file lists the names that meant twinrl's pieces when it
was written, and is read with those meanings: any other name in it, or inside one of its pieces, is the user's.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

PREFIX = "twinrl."
SAVED_KEY = "built_in"
"""The key under which a saved file lists those names, each as its kind and its name: `layer rms_norm`."""

SAVED_BUILT_INS: ContextVar[frozenset[str] | None] = ContextVar("saved_built_ins", default=None)
"""What the saved file that is being read lists. None while no such file is."""


@contextlib.contextmanager
def names_as_saved(built_in: Iterable[str] | None) -> Iterator[None]:
    """Give names the meanings that they have in a saved file which lists `built_in`. None gives today's."""
    token = SAVED_BUILT_INS.set(None if built_in is None else frozenset(built_in))
    try:
        yield
    finally:
        SAVED_BUILT_INS.reset(token)
