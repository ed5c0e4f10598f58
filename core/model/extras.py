"""The inputs that pass by a model's preprocessors: the head's candidates, and the memory's previous reward."""

import numpy as np
from gymnasium import spaces

from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.head import Head
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest
from twinrl.core.preprocessors.normalize import Normalize
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space

_NORMALIZE = Normalize(epsilon=0)


class NormalizedExtras:
    """A spec's `normalize_extras`. The statistics are kept and updated with those of the preprocessors.

    Args:
        scope: The model's.
        head: The model's.
        space: The observation space, as the head reads it.
        takes_rewards: Whether a memory takes the previous reward.
    """

    def __init__(self, scope: Scope, head: Head | None, space: Space, takes_rewards: bool) -> None:
        scope = scope.child("preprocessors", "extras")
        self._rewards: Forward | None = None
        self._candidates: dict[Path, Forward] = {}
        if takes_rewards:
            self._rewards, _ = _NORMALIZE.build(scope.child("prev_reward"), spaces.Box(-np.inf, np.inf, ()))
        for part, key in ({} if head is None else head.candidate_keys()).items():
            path, candidates = tree.find(space, key)
            if path not in self._candidates:
                place = scope.child("candidates", *(() if part == () else path))
                self._candidates[path], _ = _NORMALIZE.build(place, candidates)

    def __call__(self, call: Call, obs: Nest) -> Nest:
        """Return the raw `obs` with its candidates normalised. The call's previous reward is replaced."""
        if self._rewards is not None and "prev_reward" in call.inputs:
            ops = call.ops
            rewards = self._rewards(call, ops.reshape(ops.cast(call.inputs["prev_reward"]), (-1,)))
            call.inputs = {**call.inputs, "prev_reward": ops.reshape(rewards, call.batch_shape)}
        for path, normalize in self._candidates.items():
            obs = tree.put(obs, path, normalize(call, tree.get(obs, path)))
        return obs
