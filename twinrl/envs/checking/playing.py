"""Play episodes blindly, and keep what the checks need of them."""

import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.graph.observed_mask import Allowed
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.envs import batches
from twinrl.envs.blind_policy import BlindPolicy
from twinrl.envs.checking.observations import Extent, extents_of, malformed_part
from twinrl.envs.checking.report import Finding, Stuck
from twinrl.envs.copies import EnvFailure, Outcome
from twinrl.envs.evaluation import Arena
from twinrl.envs.masks import MASK_KEY
from twinrl.envs.stepping import Environments

_MOST_COLUMNS = 512
"""Of a larger part of the observation, an episode keeps this many values, evenly spaced."""


class Episode(NamedTuple):
    """`T` steps of one copy."""

    seen: Array
    """`[T, columns]`: numbers that stand for each observation that was acted on."""
    actions: Array
    """`[T, components]`."""
    choices: Array
    """`[T]`: how many flags the mask had set. 0 if there is no mask."""
    rewards: Array
    """`[T]`."""
    ended: bool
    terminated: bool

    @property
    def length(self) -> int:
        return len(self.rewards)

    def repeats(self, other: "Episode") -> bool:
        """Return whether both show and pay the same, for as long as both went on, and neither ended sooner."""
        shorter = min(self, other, key=lambda episode: episode.length)
        if self.length != other.length and shorter.ended:
            return False
        steps = shorter.length
        return are_close(self.seen[:steps], other.seen[:steps]) and self.pays_as(other)

    def pays_as(self, other: "Episode") -> bool:
        """Return whether both have the same rewards, for as long as both went on."""
        steps = min(self.length, other.length)
        return are_close(self.rewards[:steps], other.rewards[:steps])


def are_close(first: Array, second: Array) -> bool:
    return bool(np.allclose(first, second, rtol=1e-9, atol=0))


class Allowance:
    """The steps and the seconds that one experiment may take. The seconds only bind a slow environment."""

    def __init__(self, steps: int, seconds: float) -> None:
        self.steps = steps
        self._deadline = time.monotonic() + seconds

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_spent(self) -> bool:
        return self.steps <= 0 or self.is_late


class Prober:
    """Plays in an arena. Whatever stops the play is raised as `Stuck`.

    Attributes:
        extents: The range of each part of the observations so far.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._copies = arena.copies
        # The rewards are judged as the environment gives them.
        config = arena.config.replace(reward_clip=None)
        self._envs = Environments(config, arena.copies.count, seed=0, start=False, copies=arena.copies)
        self._paths = [path for path, _ in tree.leaves(self._envs.observation_space)]
        self.extents: list[Extent] = extents_of(self._envs.observation_space)

    def play(
        self, policy: BlindPolicy, seed: int, max_steps: int, allowance: Allowance, going_on: bool = False
    ) -> list[Episode]:
        """Return one episode of each copy. `seed` and `going_on` are as in a scorer's `Batch`."""
        self._time = 0
        self._outcome: Outcome | None = None
        try:
            episodes = self._play(policy, seed, max_steps, allowance, going_on)
        except EnvFailure as failure:
            raise Stuck(self._explain(failure)) from failure
        allowance.steps -= sum(episode.length for episode in episodes)
        return episodes

    def first_action(self, policy: BlindPolicy) -> Any:
        """Return an action that the first copy allows after `reset(seed=0)`."""
        self._envs.begin(self._copies.reset(0))
        actions = policy.choose(self._envs.count, policy.allowed(self._envs.observations, self._envs.masks))
        return batches.unstack(self._envs.action_space, actions)[0]

    def _play(
        self, policy: BlindPolicy, seed: int, max_steps: int, allowance: Allowance, going_on: bool
    ) -> list[Episode]:
        envs = self._envs
        self._outcome = self._copies.reset(seed, going_on)
        envs.begin(self._outcome)
        self._watch(envs.observations)
        playing = np.ones(envs.count, bool)
        terminated = np.zeros(envs.count, bool)
        lengths = np.zeros(envs.count, np.int64)
        steps: list[tuple[Array, ...]] = []
        while playing.any() and self._time < max_steps and not (steps and allowance.is_late):
            seen = self._columns(envs.observations)
            allowed = self._allowed(policy, playing)
            actions = policy.choose(envs.count, allowed)
            self._time += 1
            self._outcome = None
            self._outcome = self._copies.step(actions)
            step = envs.follow(self._outcome)
            self._watch(step.next_obs)
            choices = np.zeros(envs.count, np.int64) if allowed is None else allowed.flags.sum(axis=1)
            flat_actions = np.hstack([x.reshape(envs.count, -1) for x in batches.leaves(actions)])
            steps.append((seen, flat_actions, choices, step.rewards))
            lengths += playing
            if step.episodes:
                terminated |= playing & step.terminated
                playing = playing & ~(step.terminated | step.truncated)
        fields = [np.array(field) for field in zip(*steps, strict=True)]
        return [
            Episode._make([*(x[:length, row] for x in fields), not playing[row], bool(terminated[row])])
            for row, length in enumerate(lengths)
        ]

    def _watch(self, obs: Any) -> None:
        for extent in self.extents:
            extent.add(tree.get(obs, extent.path))

    def _columns(self, obs: Any) -> Array:
        """Return `[count, columns]`. A part's sum, and its count of values other than 0, stand for all of it."""
        columns = []
        for path in self._paths:
            part = tree.get(obs, path)
            if not isinstance(part, np.ndarray):
                columns.append(np.array([[_checksum(item)] for item in part]))
                continue
            rows = part.reshape(len(part), -1)
            columns.append(rows[:, :: 1 + (rows.shape[1] - 1) // _MOST_COLUMNS])
            if rows.shape[1] > 1:
                columns += [rows.sum(1, np.float64, keepdims=True), (rows != 0).sum(1, keepdims=True)]
        return np.concatenate(columns, axis=1, dtype=np.float64)

    def _allowed(self, policy: BlindPolicy, playing: Array) -> Allowed | None:
        try:
            allowed = policy.allowed(self._envs.observations, self._envs.masks)
        except InputError as error:
            raise Stuck(Finding("error", MASK_KEY, str(error))) from None
        if allowed is None:
            return None
        by_component = np.logical_or.reduceat(
            allowed.flags[playing], np.cumsum([0, *policy.rule.counts[:-1]]), axis=1
        )
        if by_component.all():
            return allowed
        is_in_info = self._envs.masks is not None or self.arena.mask_key is None
        part = MASK_KEY if is_in_info else f"observation.{self.arena.mask_key}"
        which = f" in component {by_component.all(axis=0).argmin()}" if len(policy.rule.counts) > 1 else ""
        message = (
            f"{self._place()}, the mask allows no action{which}, though the episode goes on. End the episode "
            "there, or allow an action that does nothing."
        )
        raise Stuck(Finding("empty_mask", part, message))

    def _place(self) -> str:
        return f"At step {self._time:,} of an episode" if self._time else "At a reset"

    def _explain(self, failure: EnvFailure) -> Finding:
        if self._outcome is not None:
            rewards: Sequence[float] | Array = self._outcome.rewards
            if not np.isfinite(rewards).all():
                bad = np.asarray(rewards)[~np.isfinite(rewards)][0]
                said = "NaN" if np.isnan(bad) else bad
                return Finding("not_finite", "reward", f"{self._place()}, the reward is {said}.")
            if found := malformed_part(self._envs.observation_space, self._outcome):
                return Finding(found.kind, found.part, f"{self._place()}, {found.message}")
        message = f"{self._place()}, the environment {failure.args[1].rstrip('.')}."
        return Finding("error", "step" if self._time else "reset", message)


def _checksum(item: Any) -> int:
    """Return a number that stands for a value that is no array, such as a text or a sequence."""
    return zlib.crc32(b"".join(x.tobytes() for x in batches.leaves(item) if not x.dtype.hasobject))
