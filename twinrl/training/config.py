"""The config of a run."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from twinrl.core.errors import InputTypeError, SpecError
from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.documents import check_limits, read_document, read_mapping
from twinrl.core.specs.options import AnyCase, Count, Options, Positive, Size, canonical_word
from twinrl.envs import EnvConfig
from twinrl.plugins import import_module
from twinrl.training.algorithms import AlgorithmSpec, Ppo, Switch

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
PathText = Annotated[
    str, BeforeValidator(lambda x: os.path.expanduser(x) if isinstance(x, str | os.PathLike) else x)
]


class Init(Options):
    """Start from a saved model's weights, or from those under the parts in `only`."""

    source: PathText = Field(alias="from")
    only: Annotated[Names, Field(min_length=1)] | None = None


class EvaluationConfig(Options):
    every: Size | None = None
    """Left out, it depends on the algorithm."""
    episodes: Size = 5
    deterministic: bool = True
    seed: Count = 1_000_000
    """Far from the seeds of `twinrl evaluate`, which then does not score the episodes that chose the best."""
    max_steps: Size | None = None


class RunConfig(Options):
    """A config can name modules to import, so trust one as you would a script."""

    env: EnvConfig
    algorithm: AlgorithmSpec = Field(default_factory=Ppo)
    model: ModelSpec | None = None
    """Left out: that of `init`, or else the algorithm's default."""
    init: Init | None = None
    steps: Annotated[Size, Field(le=10**15)] = 100_000
    seed: Count = 0
    checkpoint_every: Size = 50_000
    log_every: Size = 1000
    evaluation: Annotated[EvaluationConfig | None, Switch] = EvaluationConfig()
    imports: Names = ()
    device: str = "cpu"
    dtype: Annotated[Literal["float32", "float64"], AnyCase] = "float32"
    act_on: Annotated[Literal["auto", "numpy", "backend"], AnyCase] = "auto"
    worker_timeout: Annotated[Positive, Field(le=1e6)] = 300.0

    @field_validator("init", mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"from": value} if isinstance(value, str | os.PathLike) else value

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
        key = key_of(spec, "head")
        return {**spec, key: _typed(spec.get(key, {}), info.data["algorithm"].head)}

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.algorithm.head == "q" and self.evaluation and not self.evaluation.deterministic:
            raise ValueError(
                "evaluation.deterministic: a Q head has no distribution to draw from. Leave it out."
            )
        return self


ConfigSource: TypeAlias = RunConfig | Mapping[str, Any] | str | os.PathLike[str]


def key_of(mapping: Mapping[Any, Any], name: str) -> Any:
    """The key `name` as the user has typed it."""
    return next((key for key in mapping if canonical_word(key) == name), name)


def _typed(head: Any, default: str) -> Any:
    if not isinstance(head, Mapping):
        return head
    typed = {key_of(head, "type"): default, **head}
    key = key_of(head, "routes")
    if isinstance(routes := head.get(key), Mapping):
        typed[key] = {tag: _typed(route, default) for tag, route in routes.items()}
    elif isinstance(routes, list | tuple):
        typed[key] = [_typed(route, default) for route in routes]
    return typed


def read_config(source: ConfigSource, **overrides: Any) -> RunConfig:
    """Import the modules that a config names, then validate it. Overrides that are None do not count.

    An id as the `env` override keeps the wrappers. `imports` are added, in place of any file of the same name.
    """
    data, file = _as_mapping(source)
    for name, value in overrides.items():
        if value is not None:
            data[key_of(data, name)] = _overridden(name, data.get(key_of(data, name)), value)
    key = key_of(data, "imports")
    data[key] = [_imported(name) if isinstance(name, str) else name for name in _listed(data.get(key))]
    try:
        return _portable(RunConfig.read(data), Path(file).parent)
    except SpecError as error:
        raise SpecError(f"{file}: {error}" if file else str(error)) from None


def _overridden(name: str, own: Any, value: Any) -> Any:
    if name == "imports":
        replaced = {os.path.basename(each) for each in value}
        return [*(each for each in _listed(own) if os.path.basename(str(each)) not in replaced), *value]
    if name == "env" and isinstance(own, Mapping) and isinstance(value, str):
        return {k: v for k, v in own.items() if canonical_word(k) not in ("id", "factory")} | {"id": value}
    return value


def _imported(name: str) -> str:
    """Import a module. Returns a name that finds it again from another working folder."""
    file = getattr(import_module(name), "__file__", None)
    local = os.path.abspath(os.path.expanduser(name) if name.endswith(".py") else f"{name}.py")
    return local if name.endswith(".py") or file == local else name


def _portable(config: RunConfig, folder: Path) -> RunConfig:
    """The config with whole paths. A `file.py:Thing` becomes `file:Thing`, and its file one of the imports."""
    env, imports = config.env, list(config.imports)

    def by_module(name: Any) -> Any:
        file, _, thing = name.rpartition(":") if isinstance(name, str) else ("", "", "")
        if not file.endswith(".py"):
            return name
        imports.append(_imported(_found(folder, file)))
        return f"{Path(file).stem}:{thing}"

    wrappers = [wrapper.replace(type=by_module(wrapper.type)) for wrapper in env.wrappers]
    return config.replace(
        env=env.replace(id=by_module(env.id), factory=by_module(env.factory), wrappers=wrappers),
        imports=list(dict.fromkeys(imports)),
        init=config.init and config.init.replace(source=os.path.abspath(config.init.source)),
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _as_mapping(source: ConfigSource) -> tuple[dict[str, Any], str]:
    """The config's keys and values, and the name of its file, if it has one."""
    if isinstance(source, RunConfig):
        return {name: getattr(source, name) for name in RunConfig.model_fields}, ""
    if isinstance(source, Mapping):
        check_limits(source, "config")
        return dict(source), ""
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(f"config: expected a mapping or a file's path, got {type(source).__name__}.")
    return _beside(Path(source).parent, read_mapping(source)), os.fspath(source)


def _found(folder: Path, value: Any) -> Any:
    """A path in a config file is looked for beside that file first, and then from the working folder."""
    return (
        str(folder / value) if isinstance(value, str) and value and os.path.exists(folder / value) else value
    )


def _beside(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    found = functools.partial(_found, folder)
    for name in ("model", "init", "imports"):
        value = data.get(key := key_of(data, name))
        if name == "imports" and value is not None:
            data[key] = [found(each) if str(each).endswith(".py") else each for each in _listed(value)]
        elif name == "init" and isinstance(value, dict):
            data[key] = {k: found(v) if canonical_word(k) == "from" else v for k, v in value.items()}
        elif isinstance(value, str):
            data[key] = found(value)
    return data
