"""Play episodes with a policy, and score each."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import RunError, TwinRLError
from twinrl.core.ops import Array
from twinrl.envs.batches import flat_mask
from twinrl.envs.config import EnvConfig
from twinrl.envs.copies import EnvFailure, Outcome
from twinrl.envs.group import EnvGroup
from twinrl.envs.stepping import Environments
from twinrl.envs.vector import VectorCopies
from twinrl.policy import Policy


@dataclasses.dataclass
class EpisodeScore:
    episode_return: float = 0.0
    length: int = 0
    illegal_actions: int = 0
    finished: bool = False
    had_masks: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Scorer:
    """Plays the first episode of each copy. Taking whichever episodes end soonest would favour the short ones.

    Args:
        copies: One plain environment, or a vector environment.
        config: Theirs.
        policy: Chooses the actions, and `deterministic` says whether it takes the best.
        max_steps: Where an episode is stopped.
    """

    def __init__(
        self,
        copies: EnvGroup | VectorCopies,
        config: EnvConfig,
        policy: Policy,
        deterministic: bool,
        max_steps: int,
    ) -> None:
        self._copies = copies
        self._envs = Environments(config, copies.count, seed=0, start=False, copies=copies)
        self._counts_illegal_actions = isinstance(self._envs.action_space, spaces.Discrete)
        self._policy = policy
        self._deterministic = deterministic
        self._max_steps = max_steps
        self._time = 0
        self._state: dict[str, Array] | None = None

    def score(self, seed: int, count: int, add_frame: Callable[[], None]) -> list[EpisodeScore]:
        """Play one episode in each of the first `count` copies, from the seeds `seed`, `seed + 1` and so on.

        `add_frame` is called at each of their timesteps.
        """
        self._time = 0
        try:
            return self._play(seed, count, add_frame)
        except Exception as error:
            place = f"evaluation in {self._envs.config.name}, seed {seed}, step {self._time}"
            if isinstance(error, EnvFailure):
                raise RunError(f"{place}: the environment {error.args[1].rstrip('.')}.") from error.__cause__
            if isinstance(error, TwinRLError):
                raise type(error)(f"{place}: {error}") from None
            raise RunError(f"{place}: {type(error).__name__}: {error}") from error

    def _play(self, seed: int, count: int, add_frame: Callable[[], None]) -> list[EpisodeScore]:
        envs = self._envs
        outcome = self._copies.reset(seed)
        envs.begin(outcome)
        add_frame()
        self._policy.reset()
        self._state = None
        scores = [EpisodeScore(had_masks=envs.masks is not None) for _ in range(count)]
        playing = dict(enumerate(scores))
        shown_rewards = np.zeros(envs.count)
        while playing and self._time < self._max_steps:
            masks = self._own_masks()
            actions, outcome = self._act(outcome, shown_rewards)
            self._time += 1
            step = envs.follow(outcome)
            add_frame()
            shown_rewards = step.rewards
            for row, score in playing.items():
                score.episode_return += float(outcome.rewards[row])
                score.length += 1
                if masks is not None:
                    score.illegal_actions += _is_illegal(actions[row], envs.action_space, masks[row])
            for ending, metrics in zip(outcome.endings, step.episode_metrics, strict=True):
                if ending.number in playing:
                    score = playing.pop(ending.number)
                    score.finished = True
                    score.metrics = metrics
        return scores

    def _act(self, last: Outcome, rewards: Array) -> tuple[Any, Outcome]:
        """Choose each copy's action and take it. Return the actions, and what the copies gave."""
        envs = self._envs
        if isinstance(self._copies, EnvGroup):  # On one row, `act` is many times faster than `step`.
            assert isinstance(last.observations, list)
            mask = None if envs.masks is None else envs.masks[0]
            actions = [self._policy.act(last.observations[0], self._deterministic, mask, rewards[0])]
            return actions, self._copies.step_each(actions)
        decision = self._policy.step(
            envs.observations, self._state, envs.starts, self._deterministic, envs.masks, rewards
        )
        self._state = decision.state
        return decision.action, self._copies.step(decision.action)

    def _own_masks(self) -> list[Any] | None:
        """Return the masks that `Discrete` actions are held against, used or not."""
        try:
            return self._copies.own_masks() if self._counts_illegal_actions else None
        except Exception:  # A method that is not in use may not even work.
            return None


def _is_illegal(action: Any, space: Any, mask: Any) -> bool:
    """Return whether a `Discrete` action goes against a mask. One that is not in use may be anything."""
    if mask is None:
        return False
    with contextlib.suppress(Exception):
        flags = flat_mask(mask).ravel()
        return bool(flags.size == space.n and not flags[action - space.start])
    return False
