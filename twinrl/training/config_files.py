"""Read the config of a run, whether it learns from environments or from a log."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from twinrl.core.errors import InputTypeError, SpecError
from twinrl.core.specs.documents import check_limits, read_mapping
from twinrl.core.specs.options import AnyCase, Count, OneOrMany, Options, Positive, canonical_word
from twinrl.core.specs.registry import loose
from twinrl.plugins import import_module
from twinrl.training.algorithm import algorithm_names
from twinrl.training.assignments import Assignment, key_of

_KEYS_OF_SHORT_FORMS: dict[tuple[str, ...], str] = {("env",): "id", ("init",): "from"}

Names = Annotated[tuple[str, ...], OneOrMany]
PathText = Annotated[
    str, BeforeValidator(lambda x: os.path.expanduser(x) if isinstance(x, str | os.PathLike) else x)
]


class Init(Options):
    """Start from a saved model's weights, or from those under the parts in `only`."""

    source: PathText = Field(alias="from")
    only: Annotated[Names, Field(min_length=1)] | None = None
    warm_start: bool = True
    """Whether to protect the saved policy: evaluate it first, act with it at once, and let new critics learn first."""
    critic_updates: Count | None = None
    """How many updates new critics get before the policy moves. Left out, it depends on the algorithm."""


def _path_alone(value: Any) -> Any:
    return {"from": value} if isinstance(value, str | os.PathLike) else value


class TrainingConfig(Options):
    """The settings that every run has, and how a config is read."""

    default_algorithm: ClassVar[str]

    init: Annotated[Init | None, BeforeValidator(_path_alone)] = None
    imports: Names = ()
    seed: Count = 0
    dtype: Annotated[Literal["float32", "float64"], AnyCase] = "float32"
    compile: bool = False
    """Whether to spend start-up time for faster updates. A run keeps the choice, since it changes the rounding."""
    worker_timeout: Annotated[Positive, Field(le=1e6)] = 300.0

    def with_start_of(self, saved: "TrainingConfig") -> Self:
        """Return this config with the warm start, or the lack of one, that a saved run began with."""
        if self.init is None or saved.init is None:
            return self.replace(init=saved.init)
        return self.replace(
            init=self.init.replace(warm_start=saved.init.warm_start, critic_updates=saved.init.critic_updates)
        )

    @classmethod
    def load(cls, source: Any, overrides: Mapping[str, Any], assignments: Sequence[Assignment] = ()) -> Self:
        """Read and validate a config.

        Args:
            source: A config, a mapping, an algorithm's name, or the path of a YAML or JSON file. A path inside a
                file is looked for beside that file first, and then from the working folder.
            overrides: Values that go over the source's, such as a command's flags. None does not count.
            assignments: The values of `--set`, which go over those.
        """
        data, file = cls.gather(source, overrides)
        for assignment in assignments:
            data = assignment.apply(data, cls.write_out)
        return cls.check(data, file)

    @classmethod
    def gather(cls, source: Any, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Return the keys and values that `load` would validate; and the name of their file, if they have one."""
        data, file = cls._as_mapping(source)
        for name, value in overrides.items():
            if value is not None:
                key = key_of(data, name)
                data[key] = cls._overridden(name, data.get(key), value)
        return data, file

    @classmethod
    def check(cls, data: Mapping[str, Any], file: str) -> Self:
        """Validate what `gather` has returned."""
        try:
            return cls._from_mapping(dict(data), Path(file).parent)
        except SpecError as error:
            raise SpecError(f"{file}: {error}" if file else str(error)) from None

    @classmethod
    def write_out(cls, path: tuple[str, ...], value: Any) -> Any:
        """Return the keys and values that the short form at `path` stands for; or `value`, if it is none."""
        if path == ("algorithm",) and value is None:
            return {"type": cls.default_algorithm}
        if value is None or isinstance(value, bool):
            return {}
        if not isinstance(value, str):
            return value
        if path == ("model",):
            return read_mapping(value)
        return {_KEYS_OF_SHORT_FORMS.get(path, "type"): value}

    @classmethod
    def _overridden(cls, name: str, own: Any, override: Any) -> Any:
        """Return the value of a key that both the source and the overrides may give."""
        if name == "imports":  # They are added, in place of any file of the same name.
            replaced = {os.path.basename(each) for each in override}
            return [
                *(each for each in as_list(own) if os.path.basename(str(each)) not in replaced),
                *override,
            ]
        return override

    @classmethod
    def _from_mapping(cls, data: dict[str, Any], folder: Path) -> Self:
        """Validate the config's keys and values. `folder` holds its file.

        The modules that it names are imported first, since they register what it may use.
        """
        key = key_of(data, "imports")
        data[key] = [
            import_by_name(name) if isinstance(name, str) else name for name in as_list(data.get(key))
        ]
        return cls.read(data)

    @classmethod
    def _as_mapping(cls, source: Any) -> tuple[dict[str, Any], str]:
        """Return the keys and values that the source gives; and the name of its file, if it has one."""
        if isinstance(source, cls):
            return {name: getattr(source, name) for name in source.model_fields_set}, ""
        if isinstance(source, Mapping):
            check_limits(source, "config")
            return dict(source), ""
        if not isinstance(source, str | os.PathLike):
            raise InputTypeError(f"config: expected a mapping or a file's path, got {type(source).__name__}.")
        if is_algorithm_name(source):
            return {"algorithm": source}, ""
        return _with_paths_beside(Path(source).parent, read_mapping(source)), os.fspath(source)


def is_algorithm_name(source: object) -> bool:
    """Return whether a config's source names an algorithm. A file of that name comes first."""
    return (
        isinstance(source, str)
        and loose(source) in map(loose, algorithm_names())
        and not os.path.isfile(source)
    )


def with_released_start(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a run's saved config. One of release 1.0 has no `warm_start`, and began without one."""
    if not isinstance(saved.get("init"), dict):
        return saved
    return saved | {"init": {"warm_start": False} | saved["init"]}


def import_by_name(name: str) -> str:
    """Import a module. Return a name that finds it again from another working folder."""
    file = getattr(import_module(name), "__file__", None)
    if name.endswith(".py"):
        return os.path.abspath(os.path.expanduser(name))
    local = os.path.abspath(f"{name}.py")
    return local if file == local else name


def with_defaults(head: Any, default: Mapping[str, Any]) -> Any:
    """Return a head as the user wrote it. If it is of the `default` head's type, that fills in what it leaves out."""
    written = head if isinstance(head, Mapping) else {"type": head}
    written_type = written.get(key_of(written, "type"), default["type"])
    if not isinstance(written_type, str) or loose(written_type) != loose(str(default["type"])):
        return head
    return {key_of(written, name): value for name, value in default.items()} | dict(written)


def as_list(value: Any) -> list[Any]:
    """Return the entries of a list that may stand without its brackets."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def beside(folder: Path, value: Any) -> Any:
    """Return `value` as a path in `folder`, if it names something there."""
    is_there = isinstance(value, str) and value and os.path.exists(folder / value)
    return str(folder / value) if is_there else value


def _with_paths_beside(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    find = functools.partial(beside, folder)
    for key, value in data.items():
        name = canonical_word(key)
        if name == "imports" and value is not None:
            data[key] = [find(each) if str(each).endswith(".py") else each for each in as_list(value)]
        elif name == "init" and isinstance(value, dict):
            data[key] = value | {
                inner: find(path) for inner, path in value.items() if canonical_word(inner) == "from"
            }
        elif name in ("model", "init"):
            data[key] = find(value)
    return data
