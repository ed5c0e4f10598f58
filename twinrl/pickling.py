"""The one name of twinrl that a pickled model or policy holds."""

import importlib
from typing import Any

from twinrl import backends
from twinrl.core.specs.arguments import Text, checked
from twinrl.migrations import pickles


@checked
def restore_pickled(name: Text, *arguments: Any) -> Any:
    """Make one of twinrl's objects for `pickle`. Pickles call this; programs have no need to.

    Args:
        name: The stable name of the object's class, such as `Mlp` or `torch.Model`.
        arguments: What the object is made from, if not from a state that follows in the pickle.
    """
    backend, dot, _ = name.partition(".")
    if dot:
        backends.load(backend)  # Importing a backend registers its classes.
    importlib.import_module("twinrl.policy")  # Likewise.
    return pickles.restore(name, *arguments)


restore_pickled.__module__ = "twinrl"  # Pickle names a function by this.
