"""Make any vector environment keep Gymnasium's present interface, and show what twinrl shows of a plain one."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from twinrl.core.errors import InputError, SpecError
from twinrl.core.ops import Array
from twinrl.envs.clipping import OWN_REWARD, clips_rewards, layers, real_action_space, reward_tap
from twinrl.envs.config import FROM_METHOD, EnvConfig
from twinrl.envs.engines import Remake, refuse_ale_settings
from twinrl.envs.episode_metrics import SUCCESS_KEY
from twinrl.envs.inner_copies import ask_workers, copies_to_inspect, is_idle, workers_ignoring_signals
from twinrl.envs.masks import MASK_KEY, MASK_METHOD, NO_METHOD, MaskedEnv, flag_count, method_flags
from twinrl.envs.vector_forms import VectorEnv, declared_mode, innermost
from twinrl.envs.vector_infos import FINAL_OBS, Info, in_present_form, with_column


class VectorAdapter(gym.vector.VectorWrapper):
    """Until it is closed, this changes the inside of `env`. A lent environment is then as it was before.

    Its `info` is in Gymnasium's present form. That holds the masks, from either source, and the unclipped rewards.

    Args:
        env: It is closed with this.
        config: Says where masks come from, and which keys of `info` are read.
        remake: How to seed `env`, if its `reset` does not.

    Attributes:
        mode: How it begins an episode. If it does not say, this is None until the first episode ends.
        mask_size: As in `MaskedEnv`.
    """

    def __init__(self, env: VectorEnv, config: EnvConfig, remake: Remake | None = None) -> None:
        super().__init__(env)
        self.mode = declared_mode(env)
        self.remake = remake
        self._inner: Any = innermost(env)
        self._source = config.masks
        self._keys = (MASK_KEY, SUCCESS_KEY, *config.info_keys)
        self._uses_method: bool | None = None
        self._masked_copies: list[MaskedEnv] = []
        self._ended = np.zeros(env.num_envs, bool)
        """The copies that still show the end of an episode."""
        self._undo = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            config.check_fits_vector()
            refuse_ale_settings(env)
            self._show_real_bounds()
            self._reach_inside()
            on_failure.pop_all()
        self.mask_size = flag_count(self.single_action_space)

    def _show_real_bounds(self) -> None:
        space = real_action_space(self.env)
        with copies_to_inspect(self._inner) as copies:
            if copies and copies[0].action_space == space:
                space = real_action_space(copies[0])
            clippers = [layer for copy in copies for layer in layers(copy) if clips_rewards(layer)]
        if clippers and isinstance(self._inner, AsyncVectorEnv):
            raise SpecError(
                f"env: {type(clippers[0]).__name__} inside an AsyncVectorEnv hides the environment's own reward. "
                "Wrap the vector environment in gymnasium.wrappers.vector.ClipReward instead."
            )
        self.single_action_space = space

    def _reach_inside(self) -> None:
        inner = self._inner
        self._tap = self._undo.enter_context(reward_tap(self.env))
        if isinstance(inner, AsyncVectorEnv):
            self._undo.enter_context(workers_ignoring_signals(inner))
            self._undo.callback(self._settle_workers)
        elif isinstance(inner, SyncVectorEnv):
            if len({id(copy.unwrapped) for copy in inner.envs}) < inner.num_envs:
                raise SpecError("env: two copies in this vector environment are the same object.")
            self._undo.callback(setattr, inner, "envs", inner.envs)
            source = self._source if self._batched_method() is None else False
            self._masked_copies = [MaskedEnv(copy, source) for copy in inner.envs]
            inner.envs = list(self._masked_copies)
            for copy in self._masked_copies:
                self._undo.callback(copy.release)
        self._copies_clip = any(copy.clips_rewards for copy in self._masked_copies)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        is_whole = not options or "reset_mask" not in options
        if is_whole:
            self._settle_workers()
        if self.remake and seed is not None:
            self._replace_innermost(self.remake(seed))
            seed = None
        for copy in self._masked_copies:
            copy.mask_size = self.mask_size
        obs, given = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        info = in_present_form(given, self._keys)
        if self._tap:
            self._tap.take()
        self._ended[:] = False
        if self._uses_method is None:
            self._uses_method = self._decide_on_method(info)
        return obs, self._with_masks(info, self._ended)

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, given = self.env.step(actions)
        info = in_present_form(given, self._keys)
        if self.mode is None and (np.any(terminated) or np.any(truncated)):
            self.mode = AutoresetMode.SAME_STEP if FINAL_OBS in info else AutoresetMode.NEXT_STEP
        if self.mode is not AutoresetMode.SAME_STEP:
            self._ended = np.logical_or(terminated, truncated)
        if self._copies_clip:
            info = {**info, OWN_REWARD: np.array([copy.take_own_reward() for copy in self._masked_copies])}
        elif self._tap:
            info = {**info, OWN_REWARD: self._tap.take()}
        if self._uses_method:
            info = self._with_masks(info, self._ended & np.asarray(terminated, bool))
        return obs, rewards, terminated, truncated, info

    def set_generators(self, seed: int) -> None:
        """Give the copies the generators that `reset(seed=seed)` would, and change nothing else."""
        self._settle_workers()
        generators = [np.random.default_rng(seed + row) for row in range(self.num_envs)]
        if isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv):
            self._inner.set_attr("np_random", generators)
        else:
            self._inner.np_random = generators[0]

    def unused_masks(self) -> list[Any]:
        """Return the masks of a method that is not in use. One in a worker is left alone, since it may not work."""
        if not self._masked_copies:
            return [None] * self.num_envs
        return [
            None if self._ended[row] else copy.method_mask() for row, copy in enumerate(self._masked_copies)
        ]

    def close(self, **_: Any) -> None:
        with contextlib.closing(self.env):
            self._undo.close()

    def _replace_innermost(self, remade: VectorEnv) -> None:
        holder = layers(self)[-2]
        if self._inner is holder.env:
            self._undo.callback(setattr, holder, "env", self._inner)
            self._undo.callback(lambda: holder.env.close())
        else:
            holder.env.close()
        holder.env = remade

    def _settle_workers(self) -> None:
        """Let each copy that is about to reset itself do so now.

        Without shared memory, Gymnasium's workers would otherwise spend the step after a `reset` on it.
        """
        inner = self._inner
        if (
            isinstance(inner, AsyncVectorEnv)
            and not inner.shared_memory
            and self.mode is AutoresetMode.NEXT_STEP
        ):
            rows = np.flatnonzero(self._ended).tolist()
            self._ended[:] = False
            if rows and is_idle(inner):
                ask_workers(inner, rows, "step", [None] * len(rows))

    def _batched_method(self) -> Any:
        """Return the `action_masks` that answers for all copies at once, if the environment or a wrapper has one."""
        methods = (getattr(layer, MASK_METHOD, None) for layer in layers(self.env))
        return next(filter(callable, methods), None)

    def _decide_on_method(self, first_info: Info) -> bool:
        is_in_workers = isinstance(self._inner, AsyncVectorEnv)
        has_method = self._batched_method() is not None or (
            is_in_workers and all(self._inner.call("has_wrapper_attr", MASK_METHOD))
        )
        if self._source == FROM_METHOD:
            if not (has_method or self._masked_copies):
                raise InputError(NO_METHOD)
            return has_method
        return bool(has_method and self._source and self.mask_size and MASK_KEY not in first_info)

    def _with_masks(self, info: Info, is_terminal: Array) -> Info:
        """Add the masks from the method, if that is in use. No copy is asked in a terminal state."""
        if not self._uses_method:
            return info
        rows = np.flatnonzero(~is_terminal).tolist()
        method = self._batched_method()
        masks: Sequence[Any]
        if method is None:
            masks = ask_workers(self._inner, rows, "_call", [(MASK_METHOD, (), {})] * len(rows))
        else:
            every = method()
            masks = [every[row] for row in rows]
        by_row = dict(zip(rows, masks, strict=True))
        flags = [method_flags(by_row.get(row), self.single_action_space) for row in range(self.num_envs)]
        return with_column(info, MASK_KEY, flags)
