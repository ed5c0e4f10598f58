"""The replay: add steps from several environments, draw transitions or sequences."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError, RunError
from twinrl.core.ops import Array
from twinrl.envs.frames import Stacking
from twinrl.envs.goals import Outcome
from twinrl.envs.stepping import Step
from twinrl.replay.priorities import SumTree
from twinrl.replay.regrouping import Regrouping
from twinrl.replay.ring import Fields, Ring


class Transitions(NamedTuple):
    """Sampled steps, each `[*shape, ...]`. The TD target is `reward + discount * value(next_obs)`."""

    obs: dict[str, Array]
    step: dict[str, Array]
    reward: Array
    """The discounted sum of `n_step` rewards, or of fewer if the episode or the replay ends sooner."""
    discount: Array
    """`gamma` to the power of the number of those rewards, or 0 if the episode terminated."""
    next_obs: dict[str, Array]
    """The observation after the last of those rewards."""
    weight: Array
    """Importance weights, at most 1 in each minibatch. All 1 without priorities."""
    indices: Array
    """The steps' indices in the replay, for `update_priorities` and `next_obs_of`."""


class Sequences(NamedTuple):
    """Sampled windows of `T = burn_in + length + n_step` entries, `[*shape, T, ...]`, which may span episodes.

    Run the model over `obs`, from the memory in `first`, and reset it at `episode_start`. Where `learn`
    is true, the TD target at `t` is `reward[t] + discount[t] * value[bootstrap[t]]`. Elsewhere the values are
    finite, but mean nothing.
    """

    obs: dict[str, Array]
    step: dict[str, Array]
    first: dict[str, Array]
    """`[*shape, ...]`: the step fields named in `first_only`, at each window's first entry."""
    episode_start: Array
    learn: Array
    """False in the burn-in, in the last `n_step` entries, and at final observations."""
    reward: Array
    discount: Array
    bootstrap: Array
    """The time, within the window, of the observation after the last of the rewards in `reward`."""
    weight: Array
    """`[*shape]`: each window's importance weight."""
    indices: Array
    """`[*shape]`: the index of the step whose priority stands for the window."""


class Replay:
    """A replay buffer for several environments, with n-step returns and optional priorities.

    Fields are flat, named arrays `[num_envs, ...]`. Their number types are kept, so give images as `uint8`.

    Args:
        capacity: How many steps are kept. An episode's final observation takes up the room of one.
        obs: An example of the fields that are also needed of the next step: the parts of the
            observation, the mask, and the previous action and reward.
        step: An example of the other fields, such as the action and the memory's state before it.
        gamma: The discount.
        n_step: How many rewards a sampled return sums at most.
        alpha: The exponent of priorities (Schaul et al., 2016). With 0, sampling is uniform.
        epsilon: Added to each error, so that no step has the priority 0.
        stacked: For each field that holds stacked frames, its `Environments.stacking`. A frame is stored once.

    Raises:
        SpecError: If the replay would not fit in memory.
    """

    def __init__(
        self,
        capacity: int,
        obs: Fields,
        step: Fields,
        *,
        gamma: float,
        n_step: int = 1,
        alpha: float = 0.0,
        epsilon: float = 1e-6,
        stacked: Mapping[str, Stacking] | None = None,
    ) -> None:
        self._ring = Ring(capacity, obs, step, stacked or {})
        self._gamma = gamma
        self._n_step = n_step
        self._discounts = gamma ** np.arange(n_step + 1)
        self._alpha = alpha
        self._epsilon = epsilon
        self._tree = SumTree(self._ring.size) if alpha > 0 else None
        self._max_priority = 1.0

    def __len__(self) -> int:
        """The number of steps that can be sampled."""
        return self._ring.count

    def review(self, before: Sequence[Any], steps: Sequence[Step]) -> Outcome | None:
        """See some steps as the environments gave them, before they are added. Only hindsight has a use for that."""
        return None

    def as_replayed(self, obs: Fields, next_obs: Fields) -> Fields:
        """Return the `obs` that were just added, as a sample might show them."""
        return obs

    def add(
        self,
        obs: Fields,
        step: Fields,
        reward: Array,
        terminated: Array,
        truncated: Array,
        next_obs: Fields,
        taken: Array | None = None,
    ) -> None:
        """Store some steps of every environment, at the highest priority so far. Arrays are `[steps, num_envs, ...]`.

        Args:
            obs: What was acted on. Within an episode it must be the `next_obs` of the step before.
            step: The action, and the step's other fields.
            reward: What the step earned.
            terminated: Whether the episode truly ended.
            truncated: Whether it was cut off.
            next_obs: What followed. Where an episode ended, this is its final observation.
            taken: Whether the environment took a step. Left out, all did.
        """
        ring = self._ring
        ends = terminated | truncated
        taken = np.ones(reward.shape, bool) if taken is None else taken
        for start in range(0, len(taken), ring.most_steps_at_once):
            envs, times = np.nonzero(taken[start : start + ring.most_steps_at_once].T)
            if not len(envs):
                continue
            rows = (start + times, envs)
            indices, evicted = ring.append(*rows, ends[rows], obs, next_obs)
            for name, stored in ring.steps.items():
                stored[indices] = step[name][rows]
            ring.reward[indices] = reward[rows]
            ring.terminal[indices] = terminated[rows]
            if self._tree:
                self._tree.set(evicted, 0.0)
                self._tree.set(indices, self._max_priority)
            self._note_stored(indices, rows, ends[rows])

    def _note_stored(self, indices: Array, rows: tuple[Array, Array], ends: Array) -> None:
        """Hear that the steps at these `rows` of `add`'s arrays are now at `indices`, and which ended an episode."""

    def cut(self, rows: Sequence[int]) -> None:
        """End the episodes of the environments in `rows` as a time limit would. Their next step begins a new one."""
        self._ring.closed[list(rows)] = True

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], beta: float = 1.0) -> Transitions:
        """Sample steps, with replacement.

        Args:
            rng: The source of randomness.
            shape: `(batch,)`, or `(updates, batch)` for several minibatches at once.
            beta: The exponent of the importance weights, if there are priorities.
        """
        ring = self._ring
        indices, weight = self._sample_indices(rng, shape, beta)
        reward, discount, steps = self._n_step_returns(indices)
        obs = ring.read(indices)
        next_obs = ring.read(ring.later(indices, steps))
        step = {name: stored.take(indices, axis=0) for name, stored in ring.steps.items()}
        return Transitions(obs, step, reward, discount, next_obs, weight, indices)

    def obs_of(self, indices: Array) -> dict[str, Array]:
        """Return the observations at `indices`, as they were stored."""
        return self._ring.read(indices)

    def next_obs_of(self, indices: Array) -> dict[str, Array]:
        """Return the observations one step after `indices`, whatever `n_step` is. Curiosity predicts these."""
        return self._ring.read(self._ring.later(indices, 1))

    def sample_sequences(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        length: int,
        burn_in: int = 0,
        beta: float = 1.0,
        first_only: Collection[str] = (),
    ) -> Sequences:
        """Sample windows that start from a stored memory state (Kapturowski et al., 2019).

        Args:
            rng: The source of randomness.
            shape: `(batch,)`, or `(updates, batch)` for several minibatches at once.
            length: How many steps of a window are learned from.
            burn_in: How many steps before those only warm up the memory.
            beta: The exponent of the importance weights, if there are priorities.
            first_only: The step fields that are wanted only at a window's start, such as the memory's state.
        """
        ring = self._ring
        sampled, weight = self._sample_indices(rng, shape, beta)
        times = np.arange(burn_in + length + self._n_step)
        indices = self._window_indices(sampled, burn_in, times)
        reward, discount, steps = self._n_step_returns(indices)

        step = {}
        first = {}
        for name, stored in ring.steps.items():
            if name in first_only:
                first[name] = stored.take(indices[..., 0], axis=0)
            else:
                step[name] = stored.take(indices, axis=0)
        is_learned_time = (times >= burn_in) & (times < burn_in + length)
        return Sequences(
            obs=ring.read(indices),
            step=step,
            first=first,
            episode_start=ring.age[indices] == 0,
            learn=ring.live[indices] & is_learned_time,
            reward=reward,
            discount=discount,
            bootstrap=np.minimum(times + steps, times[-1]),
            weight=weight,
            indices=sampled,
        )

    def update_priorities(self, indices: Array, errors: Array) -> None:
        """Give sampled steps the priority `(|error| + epsilon) ** alpha`. A uniform replay ignores this.

        Args:
            indices: The steps' indices, as a sample gave them.
            errors: Their TD errors, in the same shape.
        """
        if not self._tree:
            return
        priorities = (np.abs(errors, dtype=np.float64) + self._epsilon) ** self._alpha
        if not np.isfinite(priorities).all():
            raise RunError("a priority is not finite: the loss has diverged.")
        self._max_priority = max(self._max_priority, float(priorities.max()))
        # A step that has been evicted since it was sampled keeps the priority 0.
        self._tree.set(indices, priorities * self._ring.live[indices])

    def least_chance(self, indices: Array) -> float:
        """Return the chance that one draw by priority had of the least likely step at `indices`."""
        assert self._tree is not None
        return float(self._tree.priorities[indices].min()) / self._tree.total()

    def state(self) -> dict[str, Any]:
        """Return arrays and JSON values, for a checkpoint. The arrays are views: save them before any `add`."""
        priorities = self._tree.priorities[: self._ring.used] if self._tree else None
        return self._ring.state() | {"priorities": priorities, "top_priority": self._max_priority}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over the `state` of a replay of the same size. If that had no priorities, each step gets 1."""
        self._ring.restore(state)
        self._max_priority = state["top_priority"]
        if self._tree:
            self._tree = SumTree(self._ring.size)
            priorities = self._ring.live if state["priorities"] is None else state["priorities"]
            self._tree.set(np.arange(len(priorities)), priorities)

    def regrouped(self, states: Sequence[Mapping[str, Any]], picked: Regrouping) -> dict[str, Any]:
        """Return a `state` with the `picked` environments of the workers' replays whose `states` these are."""
        priorities = [state["priorities"] for state in states]
        return Ring.regrouped(states, picked) | {
            "priorities": None if priorities[0] is None else picked.entries(priorities),
            "top_priority": max(state["top_priority"] for state in states),
        }

    def _sample_indices(
        self, rng: np.random.Generator, shape: tuple[int, ...], beta: float
    ) -> tuple[Array, Array]:
        """Return the indices of live entries and their importance weights, both of the given shape."""
        if not self._ring.count:
            raise InputError("the replay is empty: add a step before drawing from it.")
        if not self._tree:
            return self._uniform_indices(rng, math.prod(shape)).reshape(shape), np.ones(shape)
        # Stratified sampling: each row of a minibatch comes from its own slice of the total priority.
        batch_size = shape[-1]
        indices = self._tree.find((np.arange(batch_size) + rng.random(shape)) / batch_size)
        priorities = self._tree.priorities[indices]
        weight = (priorities.min(axis=-1, keepdims=True) / priorities) ** beta
        return indices, weight

    def _uniform_indices(self, rng: np.random.Generator, count: int) -> Array:
        """Return `[count]` indices, by sampling among all entries and rejecting those that are not live."""
        ring = self._ring
        used = ring.used
        # The spare candidates make one round nearly always enough.
        num_candidates = (count + 16) * used // ring.count + count // 16
        candidates = rng.integers(used, size=num_candidates)
        indices: Array = candidates[ring.live.take(candidates)]
        while len(indices) < count:
            candidates = rng.integers(used, size=num_candidates)
            indices = np.concatenate([indices, candidates[ring.live.take(candidates)]])
        return indices[:count]

    def _window_indices(self, sampled: Array, burn_in: int, times: Array) -> Array:
        """Return `[*sampled.shape, T]` indices: windows that start `burn_in` entries before `sampled`.

        A window starts no earlier than its ring's oldest entry. Past the newest, it repeats that one.
        """
        ring = self._ring
        env = sampled % ring.num_envs
        # These indices are not wrapped, so that a later entry has a higher one.
        newest = ring.newest[env]
        oldest = np.maximum(newest - (ring.depth - 1 - ring.margin) * ring.num_envs, env)
        unwrapped = newest - (newest - sampled) % ring.size
        start = np.maximum(unwrapped - burn_in * ring.num_envs, oldest)
        window: Array = np.minimum(start[..., None] + times * ring.num_envs, newest[..., None])
        return window % ring.size

    def reward_range(self) -> tuple[float, float]:
        """Return the lowest and the highest stored reward."""
        rewards = self._ring.reward[self._ring.live]
        return float(rewards.min()), float(rewards.max())

    def multiply_rewards(self, factor: float) -> None:
        """Change the units of every stored reward."""
        self._ring.reward *= factor

    def _n_step_returns(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return, from each index on: the discounted sum of rewards, the discount after them, and their number."""
        ring = self._ring
        in_episode = ring.live.take(indices)
        reward = ring.reward.take(indices) * in_episode
        terminal = ring.terminal.take(indices) | ~in_episode
        steps = in_episode.astype(np.int64)
        for ahead in range(1, self._n_step):
            indices = ring.later(indices, 1)
            in_episode = in_episode & ring.live[indices]
            reward += self._gamma**ahead * ring.reward[indices] * in_episode
            terminal |= ring.terminal[indices] & in_episode
            steps += in_episode
        discount = self._discounts.take(steps) * ~terminal
        return reward, discount, steps
