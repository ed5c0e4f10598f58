"""Play episodes with a policy and score each: one at a time in a plain environment, or many in a vector one."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.envs.batches import flat_mask
from twinrl.envs.episode_metrics import episode_metrics
from twinrl.envs.episodes import EpisodeRunner, Timestep
from twinrl.envs.masks import MASK_KEY, MaskedEnv
from twinrl.envs.vector import VectorEnvironments
from twinrl.policy import Policy


@dataclasses.dataclass
class EpisodeScore:
    episode_return: float = 0.0
    length: int = 0
    illegal_actions: int = 0
    finished: bool = False
    had_masks: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Player(NamedTuple):
    """How episodes are played."""

    policy: Policy
    deterministic: bool
    max_steps: int


def score_episode(
    runner: EpisodeRunner, player: Player, seed: int, add_frame: Callable[[], None]
) -> EpisodeScore:
    """Play one episode. `add_frame` is called at each of its timesteps."""
    score = EpisodeScore()

    def act(timestep: Timestep) -> Any:
        action = player.policy.act(
            timestep.obs,
            deterministic=player.deterministic,
            action_mask=timestep.mask,
            reward=timestep.clipped_reward,
        )
        score.had_masks |= timestep.mask is not None
        score.illegal_actions += _is_illegal(action, runner.env, timestep.info.get(MASK_KEY))
        return action

    player.policy.reset()
    for timestep in runner.run(act, seed, player.max_steps):
        add_frame()
        score.episode_return += timestep.reward
    score.length = timestep.number
    score.finished = timestep.terminated or timestep.truncated
    score.metrics = episode_metrics(timestep.info, runner.info_keys)
    return score


def score_first_episodes(
    envs: VectorEnvironments, player: Player, seed: int, count: int, reward_clip: float | None
) -> list[EpisodeScore]:
    """Reset `envs`, and play the first episode of each of its first `count` copies.

    Taking whichever episodes end soonest would favour the short ones.

    Args:
        envs: They must clip no reward.
        player: How to play.
        seed: That of the first copy.
        count: How many copies are scored.
        reward_clip: The limit on the rewards that the policy is shown.
    """
    envs.reset(seed)
    returns = np.zeros(envs.count)
    lengths = np.zeros(envs.count, int)
    playing = np.arange(envs.count) < count
    rewards = np.zeros(envs.count)
    metrics: dict[int, dict[str, float]] = {}
    state = None
    for _ in range(player.max_steps):
        shown = np.clip(rewards, -reward_clip, reward_clip) if reward_clip else rewards
        decision = player.policy.step(
            envs.observations, state, envs.starts, player.deterministic, envs.masks, shown
        )
        state = decision.state
        step = envs.step(decision.action)
        rewards = step.rewards
        returns += rewards * playing
        lengths += playing
        ended = step.terminated | step.truncated
        metrics = dict(zip(np.flatnonzero(ended).tolist(), step.episode_metrics, strict=True)) | metrics
        playing &= ~ended
        if not playing.any():
            break
    has_masks = envs.masks is not None
    return [
        EpisodeScore(
            float(returns[row]),
            int(lengths[row]),
            finished=not playing[row],
            had_masks=has_masks,
            metrics=metrics.get(row, {}),
        )
        for row in range(count)
    ]


def _is_illegal(action: Any, env: MaskedEnv, mask: Any) -> bool:
    """Return whether a Discrete action goes against the environment's mask, used or not."""
    space = env.action_space
    if not isinstance(space, spaces.Discrete):
        return False
    # A mask that is not in use may be anything, and the method behind it may not even work.
    with contextlib.suppress(Exception):
        mask = env.method_mask() if mask is None else mask
        if mask is not None:
            flags = flat_mask(mask).ravel()
            return bool(flags.size == space.n and not flags[action - space.start])
    return False
