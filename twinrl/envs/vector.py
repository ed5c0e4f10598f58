"""Step a `gymnasium.vector.VectorEnv`, in any of its three autoreset modes.

After the step that ends an episode, the modes differ in where the two observations are:

| mode | the final observation | the next episode's first |
| --- | --- | --- |
| `NEXT_STEP` | that step's | the next step's, which ignores its action: see `Step.taken` |
| `SAME_STEP` | `info["final_obs"]` | that step's |
| `DISABLED` | that step's | from a reset of the copies that ended |
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from twinrl.core.errors import InputError, TwinRLError
from twinrl.core.ops import Array
from twinrl.core.spaces.tree import Space
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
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
from twinrl.envs.isolation import copy_value
from twinrl.envs.making import refuse_running_statistics
from twinrl.envs.masks import MASK_KEY, MASK_METHOD
from twinrl.envs.vector_forms import VectorAsEnv, VectorEnv, autoreset_mode, innermost

Info = Mapping[str, Any]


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
        self.env = env
        self.count = env.num_envs
        self._info_keys = info_keys
        self._seed = seed
        self._first = first
        self._mode = autoreset_mode(env)
        self._action_space = env.single_action_space
        self._batched_space = batch_space(env.single_observation_space, self.count)

    def describe(self) -> tuple[Space, Space, None]:
        return self.env.single_observation_space, self._action_space, None

    def start(self, mask_size: int | None, steps: int = 0) -> Outcome:
        refuse_running_statistics(VectorAsEnv(self.env))
        # The copies get this seed and those after it, and some environments take only 31 bits.
        outcome = self.reset(episode_seed(self._seed, self._first, steps) - self.count)
        if mask_size and outcome.masks[0] is None:
            self._warn_of_mask_method()
        return outcome

    def reset(self, seed: int) -> Outcome:
        """Begin a new episode in every copy. By Gymnasium's rule, their seeds are `seed`, `seed + 1` and so on."""
        self._returns = np.zeros(self.count)
        self._lengths = np.zeros(self.count, np.int64)
        self._resetting: Array | None = None
        """The copies whose next step will only reset them."""
        with _as_failure():
            obs, info = self.env.reset(seed=seed)
            self._masks = self._rows(info, MASK_KEY)
        return Outcome(Stacked(obs), self._masks)

    def own_masks(self) -> list[Any]:
        """Return each copy's present mask, whether or not masks are in use."""
        return self._masks

    def step(self, actions: Any) -> Outcome:
        with _as_failure():
            obs, rewards, terminated, truncated, info = self.env.step(
                batches.copy_of_actions(self._action_space, actions)
            )
            rewards = self._column(rewards, "rewards", np.float64)
            terminated = self._column(terminated, "terminations", bool)
            ended = self._column(truncated, "truncations", bool) | terminated
            only_reset, self._resetting = self._resetting, None
            if only_reset is not None:
                rewards[only_reset] = 0
                ended &= ~only_reset
            self._returns += rewards
            self._lengths += 1 if only_reset is None else ~only_reset

            outcome = Outcome(Stacked(obs), self._rows(info, MASK_KEY), rewards, (), only_reset)
            if np.count_nonzero(ended):
                outcome = self._with_endings(outcome, ended, terminated, info)
            self._masks = outcome.masks
            return outcome

    def _with_endings(self, outcome: Outcome, ended: Array, terminated: Array, info: Info) -> Outcome:
        """Return `outcome` with the episodes that `ended`, and with what to act on next, as the mode has it."""
        if ("final_obs" in info) != (self._mode is AutoresetMode.SAME_STEP):
            has = "has" if "final_obs" in info else "lacks"
            raise InputError(
                f"{has} info['final_obs'] at an episode's end, which does not fit the autoreset mode "
                f"{self._mode.name}. Give its true mode as metadata['autoreset_mode']"
            )
        rows = np.flatnonzero(ended).tolist()
        last_info = info.get("final_info", info)
        final_obs = info.get("final_obs", [None] * self.count)
        final_masks = self._rows(last_info, MASK_KEY)
        reported = {key: self._rows(last_info, key) for key in wanted_entries(last_info, self._info_keys)}

        observations, masks = outcome.observations, outcome.masks
        if self._mode is AutoresetMode.DISABLED:
            final_obs = list(iterate(self._batched_space, copy_value(outcome.observations[0])))
            obs, reset_info = self.env.reset(options={"reset_mask": ended.copy()})
            observations = _merged(final_obs, rows, list(iterate(self._batched_space, obs)))
            masks = _merged(masks, rows, self._rows(reset_info, MASK_KEY))
        elif self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended

        endings = []
        for row in rows:
            score = float(self._returns[row]), int(self._lengths[row])
            entries = {key: column[row] for key, column in reported.items()}
            end = final_obs[row], final_masks[row], bool(terminated[row])
            endings.append(EpisodeEnd(self._first + row, *end, *score, entries))
        self._returns[ended] = 0
        self._lengths[ended] = 0
        return outcome._replace(observations=observations, masks=masks, endings=endings)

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

    def snapshot(self) -> list[dict[str, Any]]:
        return [{} for _ in range(self.count)]

    def restore(self, saved: Sequence[dict[str, Any]], calls: Sequence[MethodCall], time: int) -> Restored:
        for call in calls:
            self.call(call)
        outcome = self.start(mask_size=0, steps=time * self.count)
        return Restored(outcome, replayed=[False] * self.count, starts=[True] * self.count)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A failure to close must not hide the error that ended the run.
            self.env.close()

    def _rows(self, info: Info, key: str) -> list[Any]:
        """Return a copy of each environment's entry of `info`, or None where it gave none."""
        if key not in info:
            return [None] * self.count
        present = info.get(f"_{key}", [True] * self.count)
        return [copy_value(info[key][row]) if present[row] else None for row in range(self.count)]

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        column: Array = np.array(values, dtype)
        if column.shape != (self.count,):
            raise InputError(f"gave {name} of the shape {column.shape}, for {self.count} copies")
        return column

    def _warn_of_mask_method(self) -> None:
        call = getattr(innermost(self.env), "call", None)
        with contextlib.suppress(AttributeError):
            if call and any(call("has_wrapper_attr", MASK_METHOD)):
                warnings.warn(
                    f"{MASK_METHOD}() is not called in a vector environment, so its masks are not used. "
                    "Give them as info['action_mask'], or set masks: false.",
                    stacklevel=1,
                )


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EnvFailure(
            None, str(error) if isinstance(error, TwinRLError) else describe_error(error)
        ) from error


def _merged(entries: Sequence[Any], rows: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Return `entries`, with those at `rows` taken from `others`."""
    merged = list(entries)
    for row in rows:
        merged[row] = others[row]
    return merged
