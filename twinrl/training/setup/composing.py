"""Put a new run's config together. Each of these goes over the last: tuned settings, the config, flags, `--set`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from twinrl.core.errors import InputError
from twinrl.core.spaces.tree import Space
from twinrl.envs.making import env_maker, with_exact_id
from twinrl.training.config.assignments import Assignment
from twinrl.training.config.online import RunConfig
from twinrl.training.config.reading import DECIDING_KEYS, ConfigSource, Draft, naming_file, plain
from twinrl.training.config.tuned import tuned_settings
from twinrl.training.setup.completing import default_spec, spec_with_head
from twinrl.training.setup.inheriting import inherited_keys


def compose_config(source: ConfigSource, assignments: Sequence[Assignment] = (), **flags: Any) -> RunConfig:
    """Return the validated config of a run, with its tuned settings written out.

    Args:
        source: A config, a mapping, an algorithm's name, or the path of a YAML or JSON file.
        assignments: The values of `--set`.
        flags: Values that go over the source's. None does not count.
    """
    draft = RunConfig.draft(source, flags, assignments)
    if isinstance(source, str) and not draft.file and "env" not in draft.data:
        raise InputError(f"{source} needs an environment to train in, as in env='CartPole-v1'.")
    basics = _Basics(draft)
    if draft.data.get("tuned") and basics.config.tuned:
        draft = draft._replace(data=_over_tuned(draft.data, basics))

    def write_out(path: tuple[str, ...], value: Any) -> Any:
        is_default_model = path == ("model",) and value is None
        return basics.default_model() if is_default_model else RunConfig.write_out(path, value)

    config = RunConfig.finish(draft, write_out)
    if config.model:
        with naming_file(draft.file):  # The run checks the head too, but no longer knows the file.
            spec_with_head(config.model, config.algorithm)
    return config


class _Basics:
    """The deciding keys of a config. They are validated, and an environment is made, only if that is needed."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    @functools.cached_property
    def config(self) -> RunConfig:
        kept = {key: value for key, value in self._draft.data.items() if key in DECIDING_KEYS}
        kept["algorithm"] = self._draft.data["algorithm"]["type"]
        config = RunConfig.finish(Draft(kept, self._draft.file), RunConfig.write_out)
        return config.replace(env=with_exact_id(config.env))

    @functools.cached_property
    def spaces(self) -> tuple[Space, Space]:
        """Those of the observations and of the actions."""
        with contextlib.closing(env_maker(self.config.env)()) as env:
            return env.observation_space, env.action_space

    def default_model(self) -> dict[str, Any]:
        algorithm = self.config.algorithm
        written: dict[str, Any] = plain(
            default_spec(algorithm, inherited_keys(algorithm, self.config.init), *self.spaces)
        )
        return written


def _over_tuned(data: dict[str, Any], basics: _Basics) -> dict[str, Any]:
    """Return the config with the tuned value of each key, and of each option of the algorithm, that it leaves out."""
    config = basics.config
    tuned = tuned_settings(config.algorithm, config.env.id)
    options, model = tuned.pop("algorithm"), tuned.pop("model")
    if model and config.init is None and len(basics.spaces[0].shape or ()) == 1:
        default = basics.default_model()
        tuned["model"] = default | model | {"head": default["head"] | model.get("head", {})}
    return tuned | data | {"algorithm": options | data["algorithm"]}
