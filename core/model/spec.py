"""The spec of a whole model."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from twinrl.core.graph.encoder import EncoderSpec
from twinrl.core.graph.head import HeadSpec
from twinrl.core.graph.memory import MemorySpec
from twinrl.core.graph.preprocessor import PreprocessorSpec
from twinrl.core.heads.policy import ActorCriticHead
from twinrl.core.model import built_in  # noqa: F401  Importing it registers the built-in parts.
from twinrl.core.model.rllib_config import translate
from twinrl.core.spaces.tree import Key
from twinrl.core.specs.options import AnyCase, Options, canonical_word


def _as_list(value: object) -> object:
    """One entry, or none, may stand without its brackets."""
    if value is None:
        return ()
    return [value] if isinstance(value, str | Mapping) else value


def _canonical_place(name: str) -> str:
    """The first word of a dotted name is a key of the spec, in any letter case. Later ones may be keys of a space."""
    first, dot, rest = name.partition(".")
    return f"{canonical_word(first)}{dot}{rest}"


_DottedName = Annotated[str, AfterValidator(_canonical_place)]


class ModelSpec(Options):
    """A model, described once. `ModelSpec.read` takes a mapping or a file, and the empty spec fits any spaces.

    Attributes:
        preprocessors: Change the observation, in order, before the encoder sees it.
        encoder: Turns the observation into features. Left out, it follows from the observation space.
        memory: Runs along time, between the encoder and the head.
        head: Turns the features into outputs. With None, the model gives the features.
        value_tower: Whether the value shares the encoder and the memory, or has its own.
        mask_key: The part of the observation that holds the action mask.
        freeze: The places, such as `encoder`, whose weights and statistics never change.
    """

    preprocessors: Annotated[tuple[PreprocessorSpec, ...], BeforeValidator(_as_list)] = ()
    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None
    head: HeadSpec | None = Field(default_factory=ActorCriticHead)
    value_tower: Annotated[Literal["shared", "separate"], AnyCase] = "shared"
    mask_key: Key | None = None
    freeze: Annotated[tuple[_DottedName, ...], BeforeValidator(_as_list)] = ()

    @classmethod
    def from_rllib(cls, config: Mapping[str, Any]) -> "ModelSpec":
        """Return the spec for an RLlib model config, which may hold DQN's keys too.

        Keys left out take RLlib's defaults.
        A key that would change the network and cannot be honoured is an error; one that would not is a warning.
        """
        return cls.read(translate(config))


SpecSource: TypeAlias = ModelSpec | Mapping[str, Any] | str | os.PathLike[str]
