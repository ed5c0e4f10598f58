"""The spec of a whole model."""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from twinrl.core.graph.encoder import Encoder, EncoderSpec
from twinrl.core.graph.head import Head, HeadSpec
from twinrl.core.graph.memory import Memory, MemorySpec
from twinrl.core.graph.preprocessor import Preprocessor, PreprocessorSpec
from twinrl.core.heads.policy import ActorCriticHead
from twinrl.core.model.aux_outputs import AuxOutput, AuxSpecs
from twinrl.core.model.registries import only_built_ins
from twinrl.core.spaces.tree import Key
from twinrl.core.specs.options import Options, canonical_word
from twinrl.core.specs.registry import Written


def _as_list(value: object) -> object:
    """One entry, or none, may stand without its brackets."""
    if value is None:
        return ()
    return [value] if isinstance(value, str | int | Mapping) else value


def _canonical_place(name: str) -> str:
    """The first word of a dotted name is a key of the spec, in any letter case. Later ones may be keys of a space."""
    first, dot, rest = name.partition(".")
    return f"{canonical_word(first)}{dot}{rest}"


_DottedName = Annotated[str, AfterValidator(_canonical_place)]


class ValueTower(Options):
    """A value tower that differs from the policy's.

    Attributes:
        encoder: Its encoder. Left out, it follows from the model's.
        memory: Its memory. Left out, it is like the model's; with None, the value has no memory.
    """

    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None


def _read_value_tower(value: object) -> object:
    """One validator for both forms, since a union would report each error twice."""
    if isinstance(value, ValueTower | Mapping):
        return ValueTower.model_validate(value)
    word = canonical_word(value)
    if word not in ("shared", "separate"):
        raise ValueError(
            f"expected 'shared' or 'separate', or a tower's encoder and memory, got {value!r:.80}."
        )
    return word


def _write_value_tower(tower: str | ValueTower) -> object:
    """A memory that was left out stays out, because null would take the value's memory away."""
    if isinstance(tower, str):
        return tower
    return {key: part for key, part in tower.to_dict().items() if key in tower.model_fields_set}


_ValueTowerSpec = Annotated[
    Literal["shared", "separate"] | ValueTower,
    PlainValidator(_read_value_tower),
    PlainSerializer(_write_value_tower),
]


class ModelSpec(Options):
    """A model, described once. `ModelSpec.read` takes a mapping or a file, and the empty spec fits any spaces.

    Attributes:
        preprocessors: Change the observation, in order, before the encoder sees it.
        encoder: Turns the observation into features. Left out, it follows from the observation space.
        memory: Runs along time, between the encoder and the head.
        head: Turns the features into outputs. With None, the model gives the features.
        value_tower: Whether the value shares the encoder and the memory, or has its own.
        privileged: The parts of the observation that only a value or a critic reads.
        aux: Further outputs, by name, from the features that the head reads.
        mask_key: The part of the observation that holds the action mask.
        normalize_extras: Whether the head's candidates and the memory's previous reward are normalised.
        scale_values: Whether the head's values are multiplied by the statistic `head.value_scale`.
        freeze: The places, such as `encoder`, whose weights and statistics never change.
    """

    preprocessors: Annotated[tuple[PreprocessorSpec, ...], BeforeValidator(_as_list)] = ()
    encoder: EncoderSpec | None = None
    memory: MemorySpec | None = None
    head: HeadSpec | None = Field(default_factory=ActorCriticHead)
    value_tower: _ValueTowerSpec = "shared"
    privileged: Annotated[tuple[Key, ...], BeforeValidator(_as_list)] = ()
    aux: AuxSpecs = Field(default_factory=dict)
    mask_key: Key | None = None
    normalize_extras: bool = False
    scale_values: bool = False
    freeze: Annotated[tuple[_DottedName, ...], BeforeValidator(_as_list)] = ()

    if TYPE_CHECKING:  # The fields say what a spec holds. This says what it can be made from.

        def __init__(
            self,
            *,
            preprocessors: Sequence[Written[Preprocessor]] | Mapping[str, Any] | None = ...,
            encoder: Written[Encoder] | None = ...,
            memory: Written[Memory] | None = ...,
            head: Written[Head] | None = ...,
            value_tower: Literal["shared", "separate"] | ValueTower | Mapping[str, Any] = ...,
            privileged: Sequence[str | int | Sequence[str | int]] | int | None = ...,
            aux: Mapping[str, Written[AuxOutput]] | None = ...,
            mask_key: str | int | Sequence[str | int] | None = ...,
            normalize_extras: bool = ...,
            scale_values: bool = ...,
            freeze: Sequence[str] | None = ...,
        ) -> None: ...

    @classmethod
    def from_rllib(cls, config: Mapping[str, Any]) -> "ModelSpec":
        """Return the spec for an RLlib model config, which may hold DQN's keys too.

        Keys left out take RLlib's defaults.
        A key that would change the network and cannot be honoured is an error.
        """
        # By name, since `core` imports nothing of the importers.
        translation = importlib.import_module("twinrl.interop.rllib.model_config")
        with only_built_ins():
            return cls.read(translation.translate(config))


SpecSource: TypeAlias = ModelSpec | Mapping[str, Any] | str | os.PathLike[str]
