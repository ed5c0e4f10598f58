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
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import twinrl
from twinrl import backends
from twinrl.core.errors import InputError, OverwriteError, RunError, TwinRLError, import_extra
from twinrl.core.execution.runtime import TAKES_MASK
from twinrl.core.files import replacing
from twinrl.core.ops import Array
from twinrl.core.specs.arguments import PathName, checked
from twinrl.core.specs.options import Count, Size
from twinrl.envs import make_env, saved_env
from twinrl.envs.batches import flat_mask
from twinrl.envs.evaluation import MAX_STEPS
from twinrl.envs.masks import MASK_KEY

Row = dict[str, Any]
Decide = Callable[[Any, Array | None, float, bool], tuple[Any, float]]
"""`(observation, mask, last reward, whether an episode starts) -> (action, propensity)`."""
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
    """Play episodes, seeded `seed`, `seed + 1`, ..., and write their decisions as JSON Lines or Parquet.

    `policy` is a model, a model's path, a `Policy`, a function from an observation to action probabilities,
    or None for random actions. `env` is an id or a factory.
    """
    path = Path(out)
    if not path.name.lower().endswith(_SUFFIXES):
        raise InputError(f"{path}: a log's name must end in one of {', '.join(_SUFFIXES)}.")
    if os.path.lexists(path):
        raise OverwriteError(f"{path}: already exists. Choose another name.")
    if isinstance(policy, str | os.PathLike):
        policy = twinrl.load(policy, backend=backends.REFERENCE_BACKEND)
    if hasattr(policy, "twinrl_runtime"):
        policy = twinrl.Policy(policy, seed=seed, temperature=temperature)
    elif temperature is not None:
        raise InputError("temperature applies to a model's Q-values. Give the model itself.")
    ours = isinstance(policy, twinrl.Policy)
    metadata = backends.runtime(policy.model).metadata if ours else {}
    config = saved_env(metadata, env)
    use_masks = bool(config.masks)
    with make_env(config, None) as made, replacing(path) as draft:
        if metadata.get(TAKES_MASK) is False:
            made.mask_size = 0  # It plays as it was trained, without the masks of `action_masks()`.
        decide = (
            _model_decisions(policy, made, config.reward_clip)
            if ours
            else _drawn_decisions(policy, made, seed)
        )
        rows = (
            row for index in range(episodes) for row in _play(made, decide, index, seed + index, use_masks)
        )
        _write(rows, draft)
    return path


def _model_decisions(policy: Any, env: Any, reward_clip: float | None) -> Decide:
    state, clip, space = None, reward_clip or math.inf, env.observation_space

    def decide(obs: Any, mask: Array | None, reward: float, start: bool) -> tuple[Any, float]:
        nonlocal state
        empty: Any = create_empty_array(space, 1)
        batch = concatenate(space, [obs], empty)
        masks, rewards = None if mask is None else mask[None], np.clip([reward], -clip, clip)
        decision = policy.step(batch, None if start else state, action_mask=masks, reward=rewards)
        state = decision.state
        nested = isinstance(env.action_space, spaces.Dict | spaces.Tuple)
        action = next(iterate(env.action_space, decision.action)) if nested else decision.action[0]
        return action, math.exp(decision.log_prob[0])

    return decide


def _drawn_decisions(policy: Any, env: Any, seed: int) -> Decide:
    space, rng = env.action_space, np.random.default_rng(seed)
    if policy is not None and not (callable(policy) and isinstance(space, spaces.Discrete)):
        raise InputError("policy: expected a model, a Policy, None, or for Discrete actions a function.")
    if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        density = 1 / float(np.prod(space.high - space.low, dtype=np.float64))
        return lambda *_: (rng.uniform(space.low, space.high).astype(space.dtype), density)
    if not isinstance(space, spaces.Discrete):
        raise InputError(f"random actions need a Discrete or a bounded Box, not {space}. Give a model.")

    def decide(obs: Any, mask: Array | None, reward: float, start: bool) -> tuple[Any, float]:
        odds = np.ones(space.n) / space.n if policy is None else np.asarray(policy(obs), np.float64)
        if odds.shape != (space.n,) or not ((odds >= 0).all() and abs(odds.sum() - 1) < 1e-4):
            raise InputError(f"policy: expected {space.n} probabilities with a sum of 1, got {odds!r:.80}.")
        odds = odds if mask is None else odds * (mask != 0)
        index = rng.choice(space.n, p=odds / odds.sum())
        return index + space.start, float(odds[index] / odds.sum())

    return decide


def _play(env: Any, decide: Decide, episode: int, seed: int, use_masks: bool) -> Iterator[Row]:
    """One row a decision, and a closing row with the last state."""
    step, reward, ended, cut = 0, 0.0, False, False
    try:
        obs, info = env.reset(seed=seed)
        while True:
            mask = flat_mask(info[MASK_KEY]) if use_masks and info.get(MASK_KEY) is not None else None
            row = {"mdp_id": episode, "sequence_number": step, "state_features": _plain(obs)}
            if isinstance(space := env.action_space, spaces.Discrete):
                allowed = np.arange(space.n) if mask is None else np.flatnonzero(mask)
                row["possible_actions"] = [] if ended else (allowed + space.start).tolist()
            if ended or cut:
                yield row
                return
            action, propensity = decide(obs, mask, reward, step == 0)
            obs, given, ended, cut, info = env.step(action)
            step, reward, cut = step + 1, float(given), cut or step + 1 >= MAX_STEPS
            if not math.isfinite(reward):
                raise RunError(f"the reward is {reward}.")
            outcome = {"reward": reward, "terminal": bool(ended), "truncated": bool(cut)}
            yield row | {"action": _plain(action), "action_probability": propensity, **outcome}
    except Exception as error:
        where = f"recording episode {episode}, step {step}"
        if isinstance(error, TwinRLError):
            raise type(error)(f"{where}: {error}") from None
        raise RunError(f"{where}: {type(error).__name__}: {error}") from error


def _plain(value: Any) -> Any:
    """JSON values. A tuple becomes a map, since its parts may differ in kind."""
    if isinstance(value, Mapping | tuple):
        return {
            str(k): _plain(v) for k, v in (value.items() if isinstance(value, Mapping) else enumerate(value))
        }
    return np.asarray(value).tolist()


def _write(rows: Iterator[Row], path: Path) -> None:
    if path.suffix.lower() == ".parquet":
        parquet = import_extra("pyarrow.parquet", "logs", "Writing Parquet")
        parquet.write_table(
            import_extra("pyarrow", "logs", "Writing Parquet").Table.from_pylist(list(rows)), path
        )
        return
    with gzip.open(path, "wt") if path.suffix.lower() == ".gz" else path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
