"""The registries of every kind of piece that a model's spec can hold."""

import contextlib
from typing import Any

from twinrl.core.graph.distribution import DISTRIBUTIONS
from twinrl.core.graph.encoder import ENCODERS
from twinrl.core.graph.head import HEADS
from twinrl.core.graph.layer import LAYERS
from twinrl.core.graph.memory import MEMORIES
from twinrl.core.graph.preprocessor import PREPROCESSORS
from twinrl.core.model import built_in  # noqa: F401  Importing it fills the registries.
from twinrl.core.model.aux_outputs import AUX_OUTPUTS
from twinrl.core.specs.naming import names_as_saved
from twinrl.core.specs.registry import Registry

REGISTRIES: tuple[Registry[Any], ...] = (
    PREPROCESSORS,
    ENCODERS,
    LAYERS,
    MEMORIES,
    HEADS,
    DISTRIBUTIONS,
    AUX_OUTPUTS,
)


def built_in_names() -> list[str]:
    """Return what a saved model lists, so that its names keep their meanings; see `specs/naming.py`."""
    return sorted(name for registry in REGISTRIES for name in registry.built_in_names())


def only_built_ins() -> contextlib.AbstractContextManager[None]:
    """Return a context in which no user's piece has a built-in's name, for reading a spec that twinrl has made."""
    return names_as_saved(f"{registry.kind} {name}" for registry in REGISTRIES for name in registry.spellings)
