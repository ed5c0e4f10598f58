"""The replay: add steps from several environments, draw transitions or sequences."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import InputError, RunError
from twinrl.core.ops import Array
from twinrl.envs.frames import Stacking
from twinrl.replay.priorities import SumTree
from twinrl.replay.ring import Fields, Ring

_ALL = slice(None)


class Transitions(NamedTuple):
    """The target is `reward + discount * value(next_observation)`. Leading axes are the `shape` asked for."""

    observation: dict[str, Array]
    step: dict[str, Array]
    reward: Array
    """The discounted sum of up to `n_step` rewards: fewer where the episode, or the replay so far, ends."""
    discount: Array
    """`gamma ** steps`, or 0 after a true end."""
    next_observation: dict[str, Array]
    weight: Array
    """Importance weights, at most 1 in each minibatch. All 1 without priorities."""
    places: Array
    """For `update_priorities` and `successors`."""


class Sequences(NamedTuple):
    """Windows of `T = burn_in + length + n_step` places, `[*shape, T, ...]`, which may span episodes.

    Run the model over `observation` from `first`, resetting at `episode_start`. Where `learn` is true, the
    target at `t` is `reward[t] + discount[t] * value[bootstrap[t]]`. Elsewhere values are finite filler.
    """

    observation: dict[str, Array]
    step: dict[str, Array]
    first: dict[str, Array]
    """The step fields named in `first_only`, at each window's first place: `[*shape, ...]`."""
    episode_start: Array
    learn: Array
    """False in the burn-in, in the last `n_step` places, and at final observations."""
    reward: Array
    discount: Array
    bootstrap: Array
    weight: Array
    """`[*shape]`, like `places`: a window has one priority."""
    places: Array


class Replay:
    """The last `capacity` steps. An episode's final observation takes up one step's room.

    `observation` and `step` are examples of what `add` gets: flat named arrays, one row per environment.
    `observation` is all that is also needed of the successor (the space's leaves, the mask, the previous
    action and reward). `step` is the rest (the action, the memory's state before it). Types are kept, so hand
    images over as `uint8`. With `stacked={name: envs.stacking}` that field's frames are stored once each.
    `alpha` above 0 turns priorities on. A replay that would not fit in memory is a `SpecError`.
    """

    def __init__(
        self,
        capacity: int,
        observation: Fields,
        step: Fields,
        *,
        gamma: float,
        n_step: int = 1,
        alpha: float = 0.0,
        epsilon: float = 1e-6,
        stacked: Mapping[str, Stacking] | None = None,
    ) -> None:
        self._ring = Ring(capacity, observation, step, stacked or {})
        self._gamma, self._n_step, self._alpha, self._epsilon = gamma, n_step, alpha, epsilon
        self._tree = SumTree(self._ring.size) if alpha > 0 else None
        self._top_priority = 1.0

    def __len__(self) -> int:
        return self._ring.count

    def add(
        self,
        observation: Fields,
        step: Fields,
        reward: Array,
        terminated: Array,
        truncated: Array,
        next_observation: Fields,
    ) -> None:
        """Store one step of every environment. `next_observation` is the final one where an episode ended.

        Within an episode, `observation` must be the previous call's `next_observation`.
        """
        ring, tree = self._ring, self._tree
        if ring.closed.any():
            evicted = ring.append(np.flatnonzero(ring.closed), observation, 0)
            if tree:
                tree.set(evicted, 0.0)
        places = ring.newest % ring.size
        for name, stored in ring.steps.items():
            stored[places] = step[name]
        ring.reward[places], ring.terminal[places], ring.live[places] = reward, terminated, True
        ring.count += ring.lanes
        evicted = ring.append(_ALL, next_observation, ring.age[places] + 1)
        ring.closed = np.logical_or(terminated, truncated)
        if tree:
            tree.set(places, self._top_priority)
            tree.set(evicted, 0.0)

    def cut(self, rows: Sequence[int]) -> None:
        """End these environments' episodes as a time limit would: their next step begins a new one."""
        self._ring.closed[list(rows)] = True

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], beta: float = 1.0) -> Transitions:
        """Draw with replacement. `shape` is `(batch,)`, or `(updates, batch)` for many minibatches."""
        ring = self._ring
        places, weight = self._draw(rng, shape, beta)
        reward, discount, steps = self._returns(places)
        step = {name: stored.take(places, axis=0) for name, stored in ring.steps.items()}
        successors = ring.read((places + steps * ring.lanes) % ring.size)
        return Transitions(ring.read(places), step, reward, discount, successors, weight, places)

    def successors(self, places: Array) -> dict[str, Array]:
        """The observations one step after `places`, whatever `n_step` is: what curiosity predicts."""
        return self._ring.read((places + self._ring.lanes) % self._ring.size)

    def sample_sequences(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        length: int,
        burn_in: int = 0,
        beta: float = 1.0,
        first_only: Collection[str] = (),
    ) -> Sequences:
        """Draw windows that start from a stored memory state (Kapturowski et al., 2019)."""
        ring = self._ring
        drawn, weight = self._draw(rng, shape, beta)
        newest = ring.newest[drawn % ring.lanes]
        oldest = np.maximum(newest - (ring.depth - 1 - ring.margin) * ring.lanes, drawn % ring.lanes)
        start = np.maximum(newest - (newest - drawn) % ring.size - burn_in * ring.lanes, oldest)
        times = np.arange(burn_in + length + self._n_step)
        places = np.minimum(start[..., None] + times * ring.lanes, newest[..., None]) % ring.size
        reward, discount, steps = self._returns(places)
        fields = ring.steps.items()
        return Sequences(
            observation=ring.read(places),
            step={name: a.take(places, axis=0) for name, a in fields if name not in first_only},
            first={name: a.take(places[..., 0], axis=0) for name, a in fields if name in first_only},
            episode_start=ring.age[places] == 0,
            learn=ring.live[places] & (times >= burn_in) & (times < burn_in + length),
            reward=reward,
            discount=discount,
            bootstrap=np.minimum(times + steps, times[-1]),
            weight=weight,
            places=drawn,
        )

    def update_priorities(self, places: Array, errors: Array) -> None:
        """Give drawn steps the priority `(|error| + epsilon) ** alpha`. A uniform replay ignores it."""
        if self._tree:
            priorities = (np.abs(errors, dtype=np.float64) + self._epsilon) ** self._alpha
            if not np.isfinite(priorities).all():
                raise RunError("a priority is not finite: the loss has diverged.")
            self._top_priority = max(self._top_priority, float(priorities.max()))
            self._tree.set(places, priorities * self._ring.live[places])

    def state(self) -> dict[str, Any]:
        """Arrays and JSON values, for a checkpoint. The arrays are views: save them before any `add`."""
        priorities = self._tree.leaves[: self._ring.used] if self._tree else None
        return self._ring.state() | {"priorities": priorities, "top_priority": self._top_priority}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._ring.restore(state)
        self._top_priority = state["top_priority"]
        if self._tree:
            self._tree = SumTree(self._ring.size)
            saved = self._ring.live if state["priorities"] is None else state["priorities"]
            self._tree.set(np.arange(len(saved)), saved)

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...], beta: float) -> tuple[Array, Array]:
        ring = self._ring
        if not ring.count:
            raise InputError("the replay is empty: add a step before drawing from it.")
        if self._tree:
            # Each row of a minibatch comes from its own slice of the total priority.
            places = self._tree.find((np.arange(shape[-1]) + rng.random(shape)) / shape[-1])
            priorities = self._tree.leaves[places]
            return places, (priorities.min(axis=-1, keepdims=True) / priorities) ** beta
        wanted, used = int(np.prod(shape)), ring.used
        places = np.empty(0, dtype=np.int64)
        while len(places) < wanted:
            tried = rng.integers(used, size=(wanted + 16) * used // ring.count + wanted // 16)
            places = np.concatenate([places, tried[ring.live[tried]]])
        return places[:wanted].reshape(shape), np.ones(shape)

    def _returns(self, places: Array) -> tuple[Array, Array, Array]:
        """From each place: the discounted rewards, the discount after them, and how many steps they span."""
        ring = self._ring
        going = ring.live[places]
        reward, terminal = ring.reward[places] * going, ring.terminal[places] | ~going
        steps = going.astype(np.int64)
        for ahead in range(1, self._n_step):
            places = (places + ring.lanes) % ring.size
            going = going & ring.live[places]
            reward += self._gamma**ahead * ring.reward[places] * going
            terminal |= ring.terminal[places] & going
            steps += going
        return reward, self._gamma**steps * ~terminal, steps
