"""Write a log, with propensities, from a policy and an environment."""

import gzip
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import twinrl
from twinrl import backends
from twinrl.core.errors import InputError, OverwriteError, RunError, TwinRLError, import_extra
from twinrl.core.files import replacing
from twinrl.core.ops import Array
from twinrl.core.spaces.agents import agents_of
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.arguments import PathName, checked
from twinrl.core.specs.options import Count, Size
from twinrl.envs import make_env, saved_env
from twinrl.envs.episodes import MAX_STEPS, EpisodeRunner, Timestep
from twinrl.envs.masks import MaskedEnv
from twinrl.logs.wording import counted
from twinrl.policy import Policy

Row = dict[str, Any]
Decide = Callable[[Timestep], tuple[Any, float]]
"""Returns an action and its propensity: the probability, or the density, with which it was chosen."""
_SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".json.gz", ".parquet")


@checked
def record(
    policy: Any,
    env: Any,
    out: PathName,
    *,
    episodes: Size = 100,
    seed: Count = 0,
    temperature: float | None = None,
) -> Path:
    """Play episodes, and write their decisions as a log with propensities.

    Args:
        policy: A model, a model's path, a `Policy`, a function from an observation to probabilities `[actions]`,
            or None for uniformly random actions.
        env: An environment's id or factory.
        out: A new file, in JSON Lines (which may be gzipped) or Parquet, as its name says.
        episodes: How many episodes to play.
        seed: Episodes are seeded `seed`, `seed + 1`, and so on. It also seeds the drawing of actions.
        temperature: For a model with a Q head: draw actions from a softmax of the Q-values.

    Returns:
        The log's path.

    Raises:
        RunError: If the environment fails, or gives a NaN. The episodes before that one are written all the same.
    """
    path = Path(out)
    if not path.name.lower().endswith(_SUFFIXES):
        raise InputError(f"{path}: a log's name must end in one of {', '.join(_SUFFIXES)}.")
    if os.path.lexists(path):
        raise OverwriteError(f"{path}: already exists. Choose another name.")
    if isinstance(policy, str | os.PathLike):
        policy = twinrl.load(policy, backend=backends.REFERENCE_BACKEND)
    if hasattr(policy, "twinrl_runtime"):
        policy = Policy(policy, seed=seed, temperature=temperature, masks=False)  # The environment insists.
    elif temperature is not None:
        raise InputError("temperature applies to a model's Q-values. Give the model itself.")
    metadata = backends.runtime(policy.model).metadata if isinstance(policy, Policy) else {}
    config = saved_env(metadata, env)

    with make_env(config) as environment, replacing(path) as draft:
        if agents_of(environment.observation_space):
            raise InputError(f"{config.name} has several agents, and a log holds the decisions of one.")
        if isinstance(policy, Policy):
            environment.fit_masks_to(backends.runtime(policy.model))
            decide = _model_decisions(policy, environment)
        else:
            decide = _drawn_decisions(policy, environment.action_space, seed)
        runner = EpisodeRunner(environment, config)
        recording = _Recording(runner, decide)
        _write(recording.rows(episodes, seed), draft)
    if isinstance(error := recording.error, TwinRLError):
        kept = counted(recording.finished, "finished episode")
        raise type(error)(f"{str(error).rstrip('.')}. {path} holds the {kept}.") from error.__cause__
    if error:
        raise error
    return path


class _Recording:
    """Plays episodes until one fails or is interrupted, so that those before it can be kept.

    Attributes:
        finished: How many episodes were played to their end.
        error: What stopped the next one, if anything did.
    """

    def __init__(self, runner: EpisodeRunner, decide: Decide) -> None:
        self._runner = runner
        self._decide = decide
        self.finished = 0
        self.error: BaseException | None = None

    def rows(self, episodes: int, seed: int) -> Iterator[Row]:
        """Yield the rows of each finished episode. An error in the first is raised, since nothing can be kept."""
        for index in range(episodes):
            try:
                rows = list(_episode_rows(self._runner, self._decide, index, seed + index))
            except (TwinRLError, KeyboardInterrupt) as error:
                if not self.finished:
                    raise
                self.error = error
                return
            yield from rows
            self.finished += 1


def _model_decisions(policy: Policy, env: MaskedEnv) -> Decide:
    """Decide with `Policy.step` on a batch of one, since `Policy.act` gives no probability."""
    batched_action_space = batch_space(env.action_space, 1)
    state = None

    def decide(timestep: Timestep) -> tuple[Any, float]:
        nonlocal state
        empty: Any = create_empty_array(env.observation_space, 1)
        decision = policy.step(
            concatenate(env.observation_space, [timestep.obs], empty),
            state=state if timestep.number else None,
            action_mask=None if timestep.mask is None else timestep.mask[None],
            reward=np.array([timestep.clipped_reward]),
        )
        state = decision.state
        action = next(iterate(batched_action_space, decision.action))
        return action, math.exp(decision.log_prob[0])

    return decide


def _drawn_decisions(policy: Callable[[Any], Any] | None, space: Space, seed: int) -> Decide:
    """Draw actions with the probabilities that `policy` gives, or uniformly if it is None."""
    rng = np.random.default_rng(seed)
    if policy is not None and not (callable(policy) and isinstance(space, spaces.Discrete)):
        raise InputError("policy: expected a model, a Policy, None, or for Discrete actions a function.")
    if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        density = 1 / float(np.prod(space.high - space.low, dtype=np.float64))
        return lambda _: (rng.uniform(space.low, space.high).astype(space.dtype), density)
    if not isinstance(space, spaces.Discrete):
        raise InputError(f"random actions need a Discrete or a bounded Box, not {space}. Give a model.")

    def decide(timestep: Timestep) -> tuple[Any, float]:
        if policy is None:
            weights = np.ones(space.n) / space.n
        else:
            weights = _checked_probabilities(policy(timestep.obs), int(space.n))
        if timestep.mask is not None:
            weights = weights * timestep.mask
        if not weights.any():
            raise InputError("policy: it gives no probability to any action that the mask allows.")
        probabilities = weights / weights.sum()
        index = rng.choice(space.n, p=probabilities)
        return index + space.start, float(probabilities[index])

    return decide


def _checked_probabilities(given: Any, num_actions: int) -> Array:
    values = np.asarray(given, np.float64)
    if values.shape != (num_actions,) or not ((values >= 0).all() and abs(values.sum() - 1) < 1e-4):
        raise InputError(f"policy: expected {num_actions} probabilities with a sum of 1, got {values!r:.80}.")
    return values


def _episode_rows(runner: EpisodeRunner, decide: Decide, episode: int, seed: int) -> Iterator[Row]:
    """Play an episode. Yield one row per decision, and a closing row with the last state."""
    space = runner.env.action_space
    propensity = 1.0

    def act(timestep: Timestep) -> Any:
        nonlocal propensity
        action, propensity = decide(timestep)
        return action

    with runner.locating_errors(f"recording episode {episode}"):
        timesteps = runner.run(act, seed, MAX_STEPS)
        row = _state_row(next(timesteps), episode, space)
        for timestep in timesteps:
            yield row | {
                "action": _json_value(timestep.prev_action, "the action"),
                "action_probability": propensity,
                "reward": timestep.reward,
                "terminal": timestep.terminated,
                "truncated": timestep.truncated or timestep.number == MAX_STEPS,
            }
            row = _state_row(timestep, episode, space)
        yield row


def _state_row(timestep: Timestep, episode: int, action_space: Space) -> Row:
    """Return the fields of a row that are known before its action is taken."""
    row = {
        "mdp_id": episode,
        "sequence_number": timestep.number,
        "state_features": _json_value(timestep.obs, "the observation"),
    }
    if isinstance(action_space, spaces.Discrete):
        allowed = np.arange(action_space.n) if timestep.mask is None else np.flatnonzero(timestep.mask)
        row["possible_actions"] = [] if timestep.terminated else (allowed + action_space.start).tolist()
    return row


def _json_value(value: Any, what: str) -> Any:
    """Convert an observation or an action. A tuple becomes a map, since its parts may differ in kind."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {str(key): _json_value(part, f"{what}'s {key}") for key, part in value.items()}
    array = np.asarray(value)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise RunError(f"{what} holds {'a NaN' if np.isnan(array).any() else 'an infinity'}.")
    return array.tolist()


def _write(rows: Iterator[Row], path: Path) -> None:
    if path.suffix.lower() == ".parquet":
        parquet = import_extra("pyarrow.parquet", "logs", "Writing Parquet")
        arrow = import_extra("pyarrow", "logs", "Writing Parquet")
        parquet.write_table(arrow.Table.from_pylist(list(rows)), path)
        return
    with gzip.open(path, "wt") if path.suffix.lower() == ".gz" else path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
