"""Put a new run's config together. Each of these goes over the last: tuned settings, the config, flags, `--set`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import spaces

from twinrl.core.errors import InputError, SpecError
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Options, canonical_word
from twinrl.envs.making import env_maker, with_exact_id
from twinrl.envs.vector_forms import VectorAsEnv
from twinrl.training.assignments import Assignment, key_of
from twinrl.training.building import default_spec
from twinrl.training.config import ConfigSource, RunConfig
from twinrl.training.tuned import has_tuned_settings, tuned_algorithms, tuned_settings

_DECIDING_KEYS = ("env", "init", "imports", "tuned")
"""With the algorithm's type, these decide which tuned settings and which default model apply."""


class _Task(NamedTuple):
    observation_space: Space
    action_space: Space
    has_own_number_of_copies: bool


def compose_config(source: ConfigSource, assignments: Sequence[Assignment] = (), **flags: Any) -> RunConfig:
    """Return the validated config of a run, with its tuned settings written out.

    Args:
        source: A config, a mapping, an algorithm's name, or the path of a YAML or JSON file.
        assignments: The values of `--set`.
        flags: Values that go over the source's. None does not count.
    """
    data, file = RunConfig.gather(source, flags)
    deciding = [each for each in assignments if _decides(each)]
    for assignment in deciding:
        data = assignment.apply(data, RunConfig.write_out)
    if isinstance(source, str) and not file and key_of(data, "env") not in data:
        raise InputError(f"{source} needs an environment to train in, as in env='CartPole-v1'.")

    basics = _Basics(data, file)
    if data.get(key_of(data, "tuned")) and basics.config.tuned:
        data = _over_tuned(data, basics)

    def write_out(path: tuple[str, ...], value: Any) -> Any:
        is_default_model = path == ("model",) and value is None
        return basics.default_model() if is_default_model else RunConfig.write_out(path, value)

    for assignment in assignments:
        if assignment not in deciding:
            data = assignment.apply(data, write_out)
    return RunConfig.check(data, file)


def _decides(assignment: Assignment) -> bool:
    words = assignment.words
    return words[0] in _DECIDING_KEYS or words in (("algorithm",), ("algorithm", "type"))


class _Basics:
    """The deciding keys of a config. They are validated, and an environment is made, only if that is needed."""

    def __init__(self, data: Mapping[str, Any], file: str) -> None:
        self._data = data
        self._file = file

    @functools.cached_property
    def config(self) -> RunConfig:
        kept = {key: value for key, value in self._data.items() if canonical_word(key) in _DECIDING_KEYS}
        algorithm = _written_algorithm(self._data)
        kept["algorithm"] = {key: value for key, value in algorithm.items() if canonical_word(key) == "type"}
        config = RunConfig.check(kept, self._file)
        return config.replace(env=with_exact_id(config.env))

    @functools.cached_property
    def task(self) -> _Task:
        with contextlib.closing(env_maker(self.config.env)()) as env:
            is_made_vector = isinstance(env, VectorAsEnv) and not self.config.env.vector
            return _Task(env.observation_space, env.action_space, is_made_vector)

    def default_model(self) -> dict[str, Any]:
        self.config.algorithm.check_spaces(self.task.observation_space, self.task.action_space)
        return default_spec(self.config, self.task.observation_space, self.task.action_space).to_dict()


def _written_algorithm(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the algorithm's type, and those of its options that the user has given."""
    algorithm = data.get(key_of(data, "algorithm"))
    if isinstance(algorithm, Options):
        return {
            "type": type(algorithm),
            **{name: getattr(algorithm, name) for name in algorithm.model_fields_set},
        }
    written = algorithm if isinstance(algorithm, Mapping) else RunConfig.write_out(("algorithm",), algorithm)
    return dict(written) if isinstance(written, Mapping) else {"type": written}


def _over_tuned(data: Mapping[str, Any], basics: _Basics) -> dict[str, Any]:
    """Return the config with the tuned value of each key, and of each option of the algorithm, that it leaves out."""
    config = basics.config
    if not has_tuned_settings(config.algorithm):
        raise SpecError(
            f"tuned: there are tuned settings for the built-in {', '.join(tuned_algorithms())}, "
            f"but none for this {config.algorithm.type}."
        )
    tuned = tuned_settings(config.algorithm, config.env.id)
    options, model = tuned.pop("algorithm"), tuned.pop("model")
    if basics.task.has_own_number_of_copies:
        options.pop("num_envs", None)
    algorithm = _written_algorithm(data)
    if algorithm.get(key_of(algorithm, "target_update_rate")):
        options.pop("target_update_every", None)  # DQN takes one of the two.

    observations = basics.task.observation_space
    if config.init is None and isinstance(observations, spaces.Box) and len(observations.shape) == 1:
        default = basics.default_model()
        tuned["model"] = default | model | {"head": default["head"] | model.get("head", {})}
    return _over(tuned, {**data, key_of(data, "algorithm"): _over(options, algorithm)})


def _over(defaults: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    return {key_of(written, name): value for name, value in defaults.items()} | dict(written)
