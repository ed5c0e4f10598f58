"""Step a `gymnasium.vector.VectorEnv`, in any of its three autoreset modes.

After the step that ends an episode, the modes differ in where the two observations are:

| mode | the final observation | the next episode's first |
| --- | --- | --- |
| `NEXT_STEP` | that step's | the next step's, which ignores its action: see `Step.taken` |
| `SAME_STEP` | `info["final_obs"]` | that step's |
| `DISABLED` | that step's | from a reset of the copies that ended |
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from twinrl.core.errors import InputError, TwinRLError
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
from twinrl.envs.clipping import OWN_REWARD
from twinrl.envs.copies import (
    EnvFailure,
    EpisodeEnd,
    Outcome,
    Restored,
    Stacked,
    describe_error,
    episode_seed,
)
from twinrl.envs.episode_metrics import wanted_entries
from twinrl.envs.infos import info_text
from twinrl.envs.inner_copies import resets_in_place
from twinrl.envs.isolation import copy_value
from twinrl.envs.making import refuse_running_statistics
from twinrl.envs.masks import MASK_KEY
from twinrl.envs.vector_adapter import VectorAdapter
from twinrl.envs.vector_forms import VectorEnv, innermost
from twinrl.envs.vector_infos import FINAL_INFO, FINAL_OBS, Info, entries_of, rows_of

_SUSPECT_ENDINGS = 4
"""After this many time limits, each of which ended on the next episode's first observation, it is no accident."""


class VectorCopies:
    """The `Copies` inside a vector environment.

    Args:
        env: It is closed with this.
        info_keys: As in `EnvConfig`.
        seed: The run's. The environment is seeded once, and then follows its own random streams.
        first: The first copy's number among all workers' copies.
    """

    why_fresh = "cannot be replayed in a vector environment"

    def __init__(self, env: VectorEnv, info_keys: Sequence[str], seed: int, first: int = 0) -> None:
        assert isinstance(env, VectorAdapter)
        self.env = env
        self.count = env.num_envs
        self._info_keys = info_keys
        self._seed = seed
        self._first = first
        self._keeps_infos = False
        self._declares_mode = env.mode is not None
        is_guarded = isinstance(innermost(env), SyncVectorEnv)
        self._suspect_endings: int | None = None if is_guarded else 0
        """None once the final observations are known to be true ones."""
        self._action_space = env.single_action_space
        self._batched_space = batch_space(env.single_observation_space, self.count)

    def describe(self) -> tuple[Space, Space, None]:
        return self.env.single_observation_space, self._action_space, None

    def start(self, mask_size: int | None, steps: int = 0) -> Outcome:
        refuse_running_statistics(self.env)
        if mask_size is not None:
            self.env.mask_size = mask_size
        # The copies get this seed and those after it, and some environments take only 31 bits.
        return self.reset(episode_seed(self._seed, self._first, steps) - self.count)

    def reset(self, seed: int, going_on: bool = False) -> Outcome:
        """Begin a new episode in every copy. By Gymnasium's rule, their seeds are `seed`, `seed + 1` and so on.

        When `going_on`, the seeds only replace the copies' `np_random`, and the reset gets none.
        """
        self._returns = np.zeros(self.count)
        self._lengths = np.zeros(self.count, np.int64)
        self._resetting: Array | None = None
        """The copies whose next step will only reset them."""
        with _as_failure():
            if going_on:
                self.env.set_generators(seed)
            obs, info = self.env.reset(seed=None if going_on else seed)
            self._masks = self._rows(info, MASK_KEY)
        self._shown = None if self._suspect_endings is None else copy_value(obs)
        return Outcome(Stacked(obs), self._masks)

    def returns(self) -> Array:
        """Return the unclipped return of each copy's episode so far."""
        return self._returns

    def own_masks(self) -> list[Any]:
        """Return each copy's present mask, whether or not masks are in use."""
        return self._masks if any(mask is not None for mask in self._masks) else self.env.unused_masks()

    def step(self, actions: Any) -> Outcome:
        with _as_failure():
            obs, rewards, terminated, truncated, info = self.env.step(
                batches.copy_of_actions(self._action_space, actions)
            )
            rewards = self._column(rewards, "rewards", np.float64)
            terminated = self._column(terminated, "terminations", bool)
            ended = self._column(truncated, "truncations", bool) | terminated
            only_reset, self._resetting = self._resetting, None
            own_rewards = info.get(OWN_REWARD, rewards)
            if only_reset is not None:
                if not self._declares_mode and (own_rewards[only_reset].any() or ended[only_reset].any()):
                    raise InputError(
                        "names no autoreset mode, and the step after an episode's end did more than reset. Give "
                        "metadata['autoreset_mode'], and for SAME_STEP the final observations as info['final_obs']"
                    )
                rewards[only_reset] = own_rewards[only_reset] = 0
                ended &= ~only_reset
            self._returns += own_rewards
            self._lengths += 1 if only_reset is None else ~only_reset

            outcome = Outcome(Stacked(obs), self._rows(info, MASK_KEY), rewards, (), only_reset)
            if self._keeps_infos:
                own = (entries_of(info, row) for row in range(self.count))
                outcome = outcome._replace(infos=[info_text(each.get(FINAL_INFO, each)) for each in own])
            if np.count_nonzero(ended):
                outcome = self._with_endings(outcome, ended, terminated, info)
            self._masks = outcome.masks
            if self._suspect_endings is not None and self.env.mode in (None, AutoresetMode.SAME_STEP):
                self._shown = copy_value(obs)
            return outcome

    def keep_infos(self) -> None:
        self._keeps_infos = True

    def _with_endings(self, outcome: Outcome, ended: Array, terminated: Array, info: Info) -> Outcome:
        """Return `outcome` with the episodes that `ended`, and with what to act on next, as the mode has it."""
        mode = self.env.mode
        assert mode is not None
        if (FINAL_OBS in info) != (mode is AutoresetMode.SAME_STEP):
            has = "has" if FINAL_OBS in info else "lacks"
            raise InputError(
                f"{has} info['final_obs'] at an episode's end, which does not fit the autoreset mode "
                f"{mode.name}. Give its true mode as metadata['autoreset_mode']"
            )
        rows = np.flatnonzero(ended).tolist()
        last_info = info.get(FINAL_INFO, {}) if mode is AutoresetMode.SAME_STEP else info
        final_obs = info.get(FINAL_OBS, [None] * self.count)
        final_masks = self._rows(last_info, MASK_KEY)
        reported = {key: self._rows(last_info, key) for key in wanted_entries(last_info, self._info_keys)}

        observations, masks = outcome.observations, outcome.masks
        if mode is AutoresetMode.DISABLED:
            final_obs = list(iterate(self._batched_space, copy_value(outcome.observations[0])))
            obs, reset_info = self.env.reset(options={"reset_mask": ended.copy()})
            observations = _merged(final_obs, rows, list(iterate(self._batched_space, obs)))
            masks = _merged(masks, rows, self._rows(reset_info, MASK_KEY))
        elif mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._suspect_endings is not None:
            self._check_final_obs(final_obs, outcome.observations[0], rows, terminated)

        endings = []
        for row in rows:
            score = float(self._returns[row]), int(self._lengths[row])
            entries = {key: column[row] for key, column in reported.items()}
            end = final_obs[row], final_masks[row], bool(terminated[row])
            endings.append(EpisodeEnd(self._first + row, *end, *score, entries))
        self._returns[ended] = 0
        self._lengths[ended] = 0
        return outcome._replace(observations=observations, masks=masks, endings=endings)

    def _check_final_obs(
        self, final_obs: Sequence[Any], obs: Any, rows: Sequence[int], terminated: Array
    ) -> None:
        """Refuse final observations that the reset in the same step has written over."""
        before, after = (list(iterate(self._batched_space, batch)) for batch in (self._shown, obs))
        for row in rows:
            if self._suspect_endings is None or not _are_equal(final_obs[row], after[row]):
                self._suspect_endings = None
            elif not terminated[row] and not _are_equal(before[row], after[row]):
                self._suspect_endings += 1
        if (self._suspect_endings or 0) < _SUSPECT_ENDINGS:
            return
        inner = innermost(self.env)
        if isinstance(inner, AsyncVectorEnv) and not resets_in_place(inner, rows[0]):
            self._suspect_endings = None  # Its observations go round in a cycle.
            return
        raise InputError(
            "gives the next episode's first observation as info['final_obs'], so its copies seem to reuse "
            "one array. Return a fresh array from reset, or use the autoreset mode NEXT_STEP"
        )

    def call(self, call: MethodCall) -> list[Any]:
        """A native vector form has no separate copies, so there the method is its own, with one result."""
        env: Any = innermost(self.env)
        with _as_failure():
            if hasattr(env, "call"):
                # An `AsyncVectorEnv` would shut its workers down over a missing method.
                if not all(env.call("has_wrapper_attr", call.name)):
                    raise InputError(f"has no method {call.name!r:.80}")
                return list(env.call(call.name, *call.arguments, **call.keywords))
            return [getattr(env, call.name)(*call.arguments, **call.keywords)]

    def snapshot(self, longest: int | None = None) -> list[dict[str, Any]]:
        return [{} for _ in range(self.count)]

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> Restored:
        for call in calls:
            self.call(call)
        outcome = self.start(mask_size=None, steps=time * self.count)
        return Restored(outcome, replayed=[False] * self.count, starts=[True] * self.count)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A failure to close must not hide the error that ended the run.
            self.env.close()

    def _rows(self, info: Info, key: str) -> list[Any]:
        """Return a copy of each environment's entry of `info`, or None where it gave none."""
        rows = rows_of(info, key, self.count)
        return [copy_value(entry) for entry in rows] if key in info else rows

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        column: Array = np.array(values, dtype)
        if column.shape != (self.count,):
            raise InputError(f"gave {name} of the shape {column.shape}, for {self.count} copies")
        return column


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EnvFailure(
            None, str(error) if isinstance(error, TwinRLError) else describe_error(error)
        ) from error


def _are_equal(first: Any, second: Any) -> bool:
    return all(
        np.array_equal(x.astype(y.dtype), y)
        for x, y in zip(batches.leaves(first), batches.leaves(second), strict=False)
    )


def _merged(entries: Sequence[Any], rows: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Return `entries`, with those at `rows` taken from `others`."""
    merged = list(entries)
    for row in rows:
        merged[row] = others[row]
    return merged
