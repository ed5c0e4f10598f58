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

from twinrl.core.errors import InputError, StepError, TwinRLError
from twinrl.core.ops import Array
from twinrl.envs import batches
from twinrl.envs.calls import MethodCall
from twinrl.envs.config import EnvConfig
from twinrl.envs.episode_metrics import episode_metrics, wanted_entries
from twinrl.envs.group import describe_error, episode_seed
from twinrl.envs.masks import MASK_KEY, MASK_METHOD
from twinrl.envs.stepping import EPISODES_KEY, BatchOfEnvs, Step
from twinrl.envs.vector_forms import VectorEnv, autoreset_mode, innermost

Info = Mapping[str, Any]


class VectorEnvironments(BatchOfEnvs):
    """A vector environment, as a run steps it.

    Args:
        env: It is closed with this.
        config: Says whether masks are used, and how rewards are clipped.
        seed: The run's. The environment is seeded once, and then follows its own random streams.
        first: The first copy's number among all workers' copies.
    """

    why_fresh = "cannot be replayed in a vector environment"

    def __init__(self, env: VectorEnv, config: EnvConfig, seed: int, first: int = 0) -> None:
        self.config = config
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._env = env
        self._mode = autoreset_mode(env)
        self._seed = seed
        self._first = first
        self._batched_space = batch_space(self.observation_space, self.count)
        self._stack = batches.Stacker(self.observation_space)

    def start(self, mask_size: int | None = None) -> None:
        # The copies get this seed and those after it, and some environments take only 31 bits.
        self.reset(episode_seed(self._seed, self._first, self.steps) - self.count)
        if mask_size and self.config.masks and self.masks is None:
            self._warn_of_mask_method()

    def reset(self, seed: int) -> None:
        """Begin a new episode in every copy. By Gymnasium's rule, their seeds are `seed`, `seed + 1` and so on."""
        self._returns = np.zeros(self.count)
        self._lengths = np.zeros(self.count, np.int64)
        self._resetting: Array | None = None
        """The copies whose next step will only reset them."""
        self.starts = np.ones(self.count, bool)
        with self._explaining_failures():
            obs, info = self._env.reset(seed=seed)
            self.observations = self._checked(obs)
            self._mask_shape = None
            if self.config.masks and MASK_KEY in info:
                self._mask_shape = batches.stack_masks(_rows(info, MASK_KEY, self.count)[:1]).shape[1:]
            self.masks = self._masks(info, needed=self.starts)

    def step(self, actions: Any) -> Step:
        self.steps += self.count
        with self._explaining_failures():
            obs, rewards, terminated, truncated, info = self._env.step(
                batches.copy_of_actions(self.action_space, actions)
            )
            self.observations = self._checked(obs)
            rewards = self._column(rewards, "rewards", np.float64)
            terminated = self._column(terminated, "terminations", bool)
            truncated = self._column(truncated, "truncations", bool) & ~terminated
            if np.count_nonzero(np.isfinite(rewards)) < self.count:
                raise InputError(f"gave the reward {rewards[~np.isfinite(rewards)][0]}".replace("nan", "NaN"))

            taken = None
            self.starts = np.zeros(self.count, bool)
            if self._resetting is not None:
                self.starts, self._resetting = self._resetting, None
                taken = ~self.starts
                rewards[self.starts] = 0
                terminated &= taken
                truncated &= taken
            self._returns += rewards
            self._lengths += 1 if taken is None else taken

            ended = terminated | truncated
            self.masks = self._masks(info, needed=~ended)
            step = Step(
                self.observations, self.masks, self._clipped(rewards), terminated, truncated, [], taken
            )
            return self._with_endings(step, ended, info) if np.count_nonzero(ended) else step

    def _with_endings(self, step: Step, ended: Array, info: Info) -> Step:
        episodes = list(zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True))
        self._returns[ended] = 0
        self._lengths[ended] = 0

        keys = self.config.info_keys
        last_info = info.get("final_info", info)
        columns = {key: _rows(last_info, key, self.count) for key in wanted_entries(last_info, keys)}
        metrics = [
            episode_metrics({key: column[row] for key, column in columns.items()}, keys)
            for row in np.flatnonzero(ended).tolist()
        ]
        next_obs, next_masks = self._begin_episodes(ended, info)
        return step._replace(
            next_obs=next_obs, next_masks=next_masks, episodes=episodes, episode_metrics=metrics
        )

    def _begin_episodes(self, ended: Array, info: Info) -> tuple[Any, Array | None]:
        """Set what to act on next, as the mode has it. Return the true successors, and their masks."""
        given_obs, given_masks = self.observations, self.masks
        self.starts = self.starts | ended
        if ("final_obs" in info) != (self._mode is AutoresetMode.SAME_STEP):
            has = "has" if "final_obs" in info else "lacks"
            raise InputError(
                f"{has} info['final_obs'] at an episode's end, which does not fit the autoreset mode "
                f"{self._mode.name}. Give its true mode as metadata['autoreset_mode']"
            )

        if self._mode is AutoresetMode.SAME_STEP:
            final_masks = self._masks(info.get("final_info", {}), needed=np.zeros_like(ended))
            return self._replaced(given_obs, ended, info["final_obs"]), _merged(
                given_masks, ended, final_masks
            )
        if self._mode is AutoresetMode.DISABLED:
            obs, reset_info = self._env.reset(options={"reset_mask": ended.copy()})
            self.observations = self._replaced(given_obs, ended, list(iterate(self._batched_space, obs)))
            self.masks = _merged(given_masks, ended, self._masks(reset_info, needed=ended))
        else:
            self._resetting = ended
            if given_masks is not None:  # The model still chooses an action, and a final mask may allow none.
                self.masks = _merged(given_masks, ended, np.ones_like(given_masks))
        return given_obs, given_masks

    def call(self, call: MethodCall) -> list[Any]:
        """A native vector form has no separate copies, so there the method is its own, with one result."""
        env: Any = innermost(self._env)
        with self._explaining_failures():
            if hasattr(env, "call"):
                # An `AsyncVectorEnv` would shut its workers down over a missing method.
                if not all(env.call("has_wrapper_attr", call.name)):
                    raise InputError(f"has no method {call.name!r:.80}")
                return list(env.call(call.name, *call.arguments, **call.keywords))
            return [getattr(env, call.name)(*call.arguments, **call.keywords)]

    def snapshot(self) -> dict[str, Any]:
        return {"steps": self.steps, EPISODES_KEY: [{} for _ in range(self.count)]}

    def restore(self, snapshot: dict[str, Any], calls: Sequence[MethodCall] = ()) -> list[int]:
        for call in calls:
            self.call(call)
        self.steps = snapshot["steps"]
        self.start()
        return list(range(self.count))

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A failure to close must not hide the error that ended the run.
            self._env.close()

    def steps_through(self, env: VectorEnv) -> bool:
        """Return whether `env` is this one's, or wraps the same."""
        return innermost(env) is innermost(self._env)

    def _checked(self, obs: Any) -> Any:
        return batches.checked_copy(self.observation_space, obs, self.count)

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        column: Array = np.array(values, dtype)
        if column.shape != (self.count,):
            raise InputError(f"gave {name} of the shape {column.shape}, for {self.count} copies")
        return column

    def _replaced(self, batch: Any, rows: Array, others: Any) -> Any:
        """Return a batch of observations whose `rows` are those of `others`, which has one entry for each copy."""
        items = iterate(self._batched_space, batch)
        return self._stack([others[row] if rows[row] else item for row, item in enumerate(items)])

    def _masks(self, info: Info, needed: Array) -> Array | None:
        """Return `[count, choices]`. A copy that gave no mask, and is not among the `needed`, may do anything."""
        if self._mask_shape is None:
            if self.config.masks and MASK_KEY in info:
                raise InputError(
                    "gave info['action_mask'], but not at its first reset. Give it there too, or set masks: false"
                )
            return None
        masks = np.ones((self.count, *self._mask_shape), bool)
        for row, given in enumerate(_rows(info, MASK_KEY, self.count)):
            mask = None if given is None else batches.flat_mask(given)
            if mask is not None and mask.shape == self._mask_shape:
                masks[row] = mask
            elif mask is not None or needed[row]:
                raise InputError(
                    f"gave no info['action_mask'] in copy {row}, or one of another shape than at first"
                )
        return masks

    def _warn_of_mask_method(self) -> None:
        call = getattr(innermost(self._env), "call", None)
        with contextlib.suppress(AttributeError):
            if call and any(call("has_wrapper_attr", MASK_METHOD)):
                warnings.warn(
                    f"{MASK_METHOD}() is not called in a vector environment, so its masks are not used. "
                    "Give them as info['action_mask'], or set masks: false.",
                    stacklevel=1,
                )

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, TwinRLError) else describe_error(error)
            raise StepError(f"step {self.steps:,}: {self.config.name} {cause.rstrip('.')}.") from error


def _rows(info: Info, key: str, count: int) -> list[Any]:
    """Return each copy's entry of a vector environment's `info`, or None where it gave none."""
    if key not in info:
        return [None] * count
    present = info.get(f"_{key}", [True] * count)
    return [info[key][row] if present[row] else None for row in range(count)]


def _merged(masks: Array | None, rows: Array, others: Array | None) -> Array | None:
    """Return `masks`, with its `rows` taken from `others`."""
    if masks is None or others is None:
        return None
    merged = masks.copy()
    merged[rows] = others[rows]
    return merged
