"""The config of a run in environments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from twinrl.core.specs.options import AnyCase, Count, Options, OrOff, Size, Switch, keys_of, spelled
from twinrl.envs import EnvConfig, with_exact_id
from twinrl.envs.variables import without_secrets, without_sources
from twinrl.training.algorithm import AlgorithmSpec
from twinrl.training.config.assignments import Assignment
from twinrl.training.config.reading import ConfigSource, TrainingConfig, beside, import_by_name


class EvaluationConfig(Options):
    every: Size | None = None
    """Left out, it depends on the algorithm."""
    episodes: Size = 5
    deterministic: bool = True
    seed: Count = 1_000_000
    """Far from the seeds of `twinrl evaluate`, which then does not score the episodes that chose the best."""
    max_steps: Size | None = None
    opponent: Annotated[Annotated[Literal["random"], AnyCase] | None, OrOff] = None
    """With several agents: whom the model plays against. Left out, it is `random` in a zero-sum game of two."""


class RunConfig(TrainingConfig):
    """A config can name modules to import, so give one only if you would run it as a script."""

    default_algorithm: ClassVar[str] = "twinrl.ppo"

    env: EnvConfig
    algorithm: AlgorithmSpec
    tuned: bool = False
    """Whether what the config leaves out is taken from the tuned settings: see `compose_config`."""
    steps: Annotated[Size, Field(le=10**15)] = 100_000
    checkpoint_every: Size = 50_000
    log_every: Size = 1000
    evaluation: Annotated[EvaluationConfig | None, Switch] = EvaluationConfig()
    device: str = "cpu"
    act_on: Annotated[Literal["auto", "numpy", "backend"], AnyCase] = "auto"

    def planned_updates(self) -> int:
        return self.algorithm.updates_in(self.steps)

    def course(self) -> dict[str, Any]:
        kept = super().course()
        del kept["model"]  # Two specs can only be compared once they are complete.
        # The factory and the processes change how an environment is made, and not what it does.
        env = without_sources(with_exact_id(self.env))
        return kept | {"env": env.to_dict() | {"factory": None, "processes": 0}}

    def to_save(self) -> dict[str, Any]:
        """Return the config as a run saves it, with no secret among the options of its environment."""
        return self.replace(env=without_secrets(self.env)).to_dict()

    @classmethod
    def _overridden(cls, name: str, own: Any, flag: Any) -> Any:
        """An id as the `env` keeps the wrappers."""
        if name == "env" and isinstance(own, Mapping) and isinstance(flag, str):
            return spelled(own, keys_of(EnvConfig)) | {"id": flag, "factory": None}
        return super()._overridden(name, own, flag)

    def _with_whole_paths(self, folder: Path) -> Self:
        """A `file.py:Thing` becomes `file:Thing`, and an import."""
        imports = list(self.imports)

        def by_module(name: Any) -> Any:
            file, _, thing = name.rpartition(":") if isinstance(name, str) else ("", "", "")
            if not file.endswith(".py"):
                return name
            imports.append(import_by_name(beside(folder, file)))
            return f"{Path(file).stem}:{thing}"

        wrappers = [wrapper.replace(type=by_module(wrapper.type)) for wrapper in self.env.wrappers]
        env = self.env.replace(id=by_module(self.env.id), factory=by_module(self.env.factory))
        if wrappers:  # Those that are left out must stay so.
            env = env.replace(wrappers=wrappers)
        return super()._with_whole_paths(folder).replace(env=env, imports=list(dict.fromkeys(imports)))


def read_config(source: ConfigSource, assignments: Sequence[Assignment] = (), **flags: Any) -> RunConfig:
    """Return the validated config as it is written, with no tuned settings filled in; see `TrainingConfig.load`."""
    return RunConfig.load(source, flags, assignments)
