"""The spec of a whole model."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

# Importing a module registers its pieces.
from twinrl.core.networks import attention, composites, q_heads, routing  # noqa: F401
from twinrl.core.networks.encoders import EncoderSpec
from twinrl.core.networks.heads import ActorCriticHead, HeadSpec
from twinrl.core.networks.memory import MemorySpec
from twinrl.core.networks.preprocessors import Key, PreprocessorSpec
from twinrl.core.specs.options import AnyCase, Options


def _listed(value: Any) -> Any:
    """One entry, or none, may stand without its brackets."""
    return () if value is None else [value] if isinstance(value, str | Mapping) else value


class ModelSpec(Options):
    """A model, described once. `ModelSpec.read` takes a mapping or a file; the empty spec fits any spaces."""

    preprocessors: Annotated[tuple[PreprocessorSpec, ...], BeforeValidator(_listed)] = ()
    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None
    head: HeadSpec | None = Field(default_factory=ActorCriticHead)
    value_tower: Annotated[Literal["shared", "separate"], AnyCase] = "shared"
    mask_key: Key | None = None
    freeze: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()


SpecSource: TypeAlias = ModelSpec | Mapping[str, Any] | str | os.PathLike[str]
