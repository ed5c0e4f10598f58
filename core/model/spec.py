"""The spec of a whole model."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from twinrl.core.graph.encoder import EncoderSpec
from twinrl.core.graph.head import HeadSpec
from twinrl.core.graph.memory import MemorySpec
from twinrl.core.graph.preprocessor import Key, PreprocessorSpec
from twinrl.core.heads.policy import ActorCriticHead
from twinrl.core.model import built_in  # noqa: F401  Importing it registers the built-in parts.
from twinrl.core.model.rllib_config import translate
from twinrl.core.specs.options import AnyCase, Options, canonical_word


def _listed(value: Any) -> Any:
    """One entry, or none, may stand without its brackets."""
    return () if value is None else [value] if isinstance(value, str | Mapping) else value


def _part(name: str) -> str:
    """Its first word is a key of the spec, in any letter case. Later ones may be keys of a space."""
    first, dot, rest = name.partition(".")
    return f"{canonical_word(first)}{dot}{rest}"


class ModelSpec(Options):
    """A model, described once. `ModelSpec.read` takes a mapping or a file; the empty spec fits any spaces."""

    preprocessors: Annotated[tuple[PreprocessorSpec, ...], BeforeValidator(_listed)] = ()
    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None
    head: HeadSpec | None = Field(default_factory=ActorCriticHead)
    value_tower: Annotated[Literal["shared", "separate"], AnyCase] = "shared"
    mask_key: Key | None = None
    freeze: Annotated[tuple[Annotated[str, AfterValidator(_part)], ...], BeforeValidator(_listed)] = ()

    @classmethod
    def from_rllib(cls, config: Mapping[str, Any]) -> "ModelSpec":
        """The spec for an RLlib model config, with DQN's keys if it has any. Keys left out take RLlib's defaults.

        A key that would change the network and cannot be honoured is an error; one that would not is a warning.
        """
        return cls.read(translate(config))


SpecSource: TypeAlias = ModelSpec | Mapping[str, Any] | str | os.PathLike[str]
