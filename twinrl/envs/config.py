"""The `env:` of a run config."""

import copy
import json
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal, Self, TypeAlias

import gymnasium as gym
from pydantic import (
    Field,
    JsonValue,
    PlainSerializer,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from twinrl.core.errors import SpecError
from twinrl.core.specs.options import AnyCase, Count, OneOrMany, Options, OrOff, Positive, Size, Switch
from twinrl.envs.switches import has_bare_words, settled
from twinrl.envs.vector_forms import Lent

FROM_METHOD: Final = "method"
MaskSource: TypeAlias = bool | Literal["method"]

# Their running statistics would be lost on resume and missing at inference.
STATEFUL_WRAPPERS = {
    "NormalizeObservation": "Give the model `preprocessors: [{type: normalize}]`.",
    "NormalizeReward": "Use the run's own reward normalisation.",
}
_PETTINGZOO_FACTORIES = (":env", ":parallel_env", ":raw_env")
"""A bare name that ends so is no id, but one of the functions that PettingZoo's modules have."""
_NOT_FOR_VECTORS = {
    "atari": "ALE's own vector form does that preprocessing: set it under `options`.",
    "wrappers": "Wrap it yourself with gymnasium.wrappers.vector, in a factory.",
    "frame_stack": "Stack the frames inside it, or give the model a memory.",
    "processes": "It spreads its own work.",
}


def _read_arguments(given: Any, validate: Callable[[Any], Any]) -> Any:
    options = validate(given)
    try:
        json.dumps(options, allow_nan=False)
    except ValueError:
        raise ValueError("an infinity or a NaN cannot be saved with the run. Use a large number.") from None
    # Validating makes plain text of YAML's bare words, which must wait until it is known what takes them.
    return copy.deepcopy(dict(given)) if has_bare_words(given) else options


Arguments = Annotated[
    dict[str, JsonValue], WrapValidator(_read_arguments), PlainSerializer(lambda options: settled(options))
]


class WrapperConfig(Options):
    """A class of `gymnasium.wrappers` by its name, or any other as `module:Class` or `file.py:Class`."""

    type: str
    options: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """A bare name will do, and keys beside `type` are the wrapper's arguments."""
        if isinstance(data, str):
            return {"type": data}
        if isinstance(data, Mapping) and set(data) - {"type", "options"}:
            options = {key: value for key, value in data.items() if key != "type"}
            return {"type": data["type"], "options": options} if "type" in data else {"options": options}
        return data

    @field_validator("type")
    @classmethod
    def _keeps_no_statistics(cls, name: str) -> str:
        module, _, short = name.replace(":", ".").rpartition(".")
        if short in STATEFUL_WRAPPERS and module.partition(".")[0] in ("", "gymnasium"):
            raise ValueError(f"{short} keeps statistics that cannot be saved. {STATEFUL_WRAPPERS[short]}")
        return name.strip()


class AtariConfig(Options):
    """Frame skipping, resizing and grey scale, as in Machado et al. (2018)."""

    frame_skip: Annotated[Size, Field(le=100)] = 4
    screen_size: Annotated[Size, Field(le=1024)] = 84
    noop_max: Annotated[Count, Field(le=1000)] = 30
    grayscale: bool = True


class EnvConfig(Options):
    """What to make and how to wrap it: `atari`, then `wrappers`, then `frame_stack`.

    As a field of other options, and in `EnvConfig.of`, a bare id, a bare factory or a vector environment will do.
    """

    id: str | None = None
    factory: Callable[..., Any] | str | None = None
    """In place of an id: a function that returns a fresh environment of any form, or `module:function`."""
    vector: Annotated[Annotated[Literal["native"], AnyCase] | None, OrOff] = None
    """With `native`, the id is made in its own vector form, which steps all copies in one call."""
    options: Arguments = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make` or the factory."""
    atari: Annotated[AtariConfig | None, Switch] = None
    wrappers: tuple[WrapperConfig, ...] = ()
    frame_stack: Annotated[Size, Field(le=256)] = 1
    masks: MaskSource = True
    """Whether `info["action_mask"]`, or else `action_masks()`, is used. `method` insists on the latter."""
    reward_clip: Annotated[Positive | None, OrOff] = None
    """The agent sees rewards clipped to plus or minus this. Reported returns are never clipped."""
    info_keys: Annotated[tuple[str, ...], OneOrMany] = ()
    """Keys of an episode's last `info`, whose means are reported as `info/KEY`."""
    processes: Annotated[Count, Field(le=1024)] = 0
    """Worker processes that share the environments. With 0 they run in the training process."""

    @classmethod
    def of(cls, source: Any) -> Self:
        """Return the config for an id, a factory, a vector environment, a mapping or an `EnvConfig`."""
        return cls.read(_as_mapping(source))

    @model_validator(mode="wrap")
    @classmethod
    def _one_source(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(_as_mapping(data))
        if (config.id is None) == (config.factory is None):
            raise ValueError("give either an `id`, such as CartPole-v1, or a `factory`.")
        if config.vector and config.id is None:
            raise ValueError(
                "vector: native applies to an `id`. A factory can return a vector environment itself."
            )
        if config.vector or isinstance(config.factory, Lent):
            config.check_fits_vector()
        return config

    def check_fits_vector(self) -> None:
        """Refuse the settings that act on each copy apart, since a vector environment hides its copies."""
        for name, remedy in _NOT_FOR_VECTORS.items():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise SpecError(f"{name} does not apply to a vector environment. {remedy}")

    @field_serializer("factory")
    def _factory_name(self, factory: object) -> str | None:
        return None if factory is None else self.name

    @property
    def name(self) -> str:
        """The id, or the factory as `module:function`."""
        if self.id is not None or isinstance(self.factory, str):
            return str(self.id or self.factory)
        module = getattr(self.factory, "__module__", "")
        function = getattr(self.factory, "__qualname__", "<callable>")
        return f"{module}:{function}"


def is_game(env: object) -> bool:
    """Return whether `env` is a PettingZoo environment. One that is has imported that package already."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def _as_mapping(source: Any) -> Any:
    if isinstance(source, str):
        return {"factory" if source.strip().endswith(_PETTINGZOO_FACTORIES) else "id": source.strip()}
    if isinstance(source, gym.vector.VectorEnv):
        return {"factory": Lent(source)}
    if isinstance(source, gym.Env) or is_game(source):
        raise SpecError(
            f"got the environment {source!s:.80} itself, but a run makes several. "
            "Give its id, or a function that returns a fresh one."
        )
    return {"factory": source} if callable(source) else source
