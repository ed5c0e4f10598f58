"""Frame stacking that keeps an image an image."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.ops import Array
from twinrl.core.spaces.images import guess_channels


class Stacking(NamedTuple):
    """`frames` observations joined along `axis` (0 or -1), oldest first. An episode's first is repeated."""

    frames: int
    axis: int


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the last observations: vectors end to end, images along their channels.

    Gymnasium's wrapper adds a leading axis, which turns a colour image into four dimensions.
    """

    def __init__(self, env: gym.Env[Any, Any], frames: int) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):
            raise SpecError(
                f"frame_stack needs Box observations, got {type(space).__name__}. "
                "Add the wrapper FlattenObservation, or give the model a memory."
            )
        shape = space.shape
        # A scalar, or an image with no channels, gets an axis to be joined along.
        self._shape = (*shape, 1) if len(shape) in (0, 2) else shape
        channels_first = len(shape) == 3 and guess_channels(shape) == "first"
        self.stacking = Stacking(frames, 0 if channels_first else -1)
        self._frames: deque[Array] = deque(maxlen=frames)
        low = self._join([space.low.reshape(self._shape)] * frames)
        high = self._join([space.high.reshape(self._shape)] * frames)
        self.observation_space = gym.spaces.Box(low, high, dtype=low.dtype.type)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._frames.extend([np.array(obs).reshape(self._shape)] * self.stacking.frames)
        return self._join(self._frames), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        self._frames.append(np.array(obs).reshape(self._shape))
        return self._join(self._frames), *rest

    def _join(self, frames: Sequence[Array]) -> Array:
        return np.concatenate(frames, axis=self.stacking.axis)
