"""The config of a run in environments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import Field, ValidationInfo, field_validator

from twinrl.core.heads.routed import map_written_heads
from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.documents import read_document
from twinrl.core.specs.options import AnyCase, Count, Options, Size, Switch, canonical_word
from twinrl.envs import EnvConfig
from twinrl.training.algorithm import AlgorithmSpec, choose_algorithm
from twinrl.training.assignments import Assignment, key_of
from twinrl.training.config_files import (
    TrainingConfig,
    beside,
    import_by_name,
    with_defaults,
)

DEFAULT_ALGORITHM = "ppo"


class EvaluationConfig(Options):
    every: Size | None = None
    """Left out, it depends on the algorithm."""
    episodes: Size = 5
    deterministic: bool = True
    seed: Count = 1_000_000
    """Far from the seeds of `twinrl evaluate`, which then does not score the episodes that chose the best."""
    max_steps: Size | None = None


class RunConfig(TrainingConfig):
    """A config can name modules to import, so trust one as you would a script."""

    default_algorithm: ClassVar[str] = DEFAULT_ALGORITHM

    env: EnvConfig
    algorithm: AlgorithmSpec = Field(default_factory=lambda: choose_algorithm(DEFAULT_ALGORITHM))
    model: ModelSpec | None = None
    """Left out: that of `init`, or else the algorithm's default."""
    tuned: bool = False
    """Whether what the config leaves out is taken from the tuned settings: see `compose_config`."""
    steps: Annotated[Size, Field(le=10**15)] = 100_000
    checkpoint_every: Size = 50_000
    log_every: Size = 1000
    evaluation: Annotated[EvaluationConfig | None, Switch] = EvaluationConfig()
    device: str = "cpu"
    act_on: Annotated[Literal["auto", "numpy", "backend"], AnyCase] = "auto"

    @field_validator("model", mode="before")
    @classmethod
    def _head_for_the_algorithm(cls, spec: Any, info: ValidationInfo) -> Any:
        """A spec may be a file's path, and may leave its head, or its head's type, to the algorithm."""
        if isinstance(spec, str | os.PathLike):
            spec = read_document(spec) or {}
        if isinstance(spec, ModelSpec) and "head" not in spec.model_fields_set:
            spec = {name: getattr(spec, name) for name in spec.model_fields_set}
        if not isinstance(spec, Mapping) or "algorithm" not in info.data:
            return spec

        def with_type(head: Any) -> Any:
            return with_defaults(head, info.data["algorithm"].default_head())

        key = key_of(spec, "head")
        return {**spec, key: map_written_heads(spec.get(key, {}), with_type)}

    @classmethod
    def _overridden(cls, name: str, own: Any, override: Any) -> Any:
        """An id as the `env` keeps the wrappers."""
        if name == "env" and isinstance(own, Mapping) and isinstance(override, str):
            kept = {key: value for key, value in own.items() if canonical_word(key) not in ("id", "factory")}
            return kept | {"id": override}
        return super()._overridden(name, own, override)

    @classmethod
    def _from_mapping(cls, data: dict[str, Any], folder: Path) -> Self:
        return super()._from_mapping(data, folder)._with_whole_paths(folder)

    def _with_whole_paths(self, folder: Path) -> Self:
        """Return a config that works from any folder. A `file.py:Thing` becomes `file:Thing`, and an import."""
        imports = list(self.imports)

        def by_module(name: Any) -> Any:
            file, _, thing = name.rpartition(":") if isinstance(name, str) else ("", "", "")
            if not file.endswith(".py"):
                return name
            imports.append(import_by_name(beside(folder, file)))
            return f"{Path(file).stem}:{thing}"

        wrappers = [wrapper.replace(type=by_module(wrapper.type)) for wrapper in self.env.wrappers]
        env = self.env.replace(
            id=by_module(self.env.id), factory=by_module(self.env.factory), wrappers=wrappers
        )
        init = self.init and self.init.replace(source=os.path.abspath(self.init.source))
        return self.replace(env=env, imports=list(dict.fromkeys(imports)), init=init)


ConfigSource: TypeAlias = RunConfig | Mapping[str, Any] | str | os.PathLike[str]


def read_config(source: ConfigSource, assignments: Sequence[Assignment] = (), **overrides: Any) -> RunConfig:
    """Return the validated config as it is written, with no tuned settings filled in; see `TrainingConfig.load`."""
    return RunConfig.load(source, overrides, assignments)
