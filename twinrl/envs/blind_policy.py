"""Act without looking: at random, or always alike. Masks are obeyed."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.graph.masks import MaskRule
from twinrl.core.learning.action_scale import ActionScale
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.envs import batches
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.policy import Decision

_MOST_CONSTANT_CHOICES = 8


class BlindPolicy:
    """Stands in for a `Policy`. A component with no bounds is taken to lie between -1 and 1.

    Args:
        observation_space: The environment's, and `action_space` likewise.
        mask_key: The part of the observation that is a mask, or a `Sequence` that holds one item for each action.
        seed: The seed of the draws.
        level: Left out, actions are uniform. Otherwise each component stays this far through its range, from 0 to
            1, and is random only where that choice is masked.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        mask_key: Key | None,
        seed: int,
        level: float | None = None,
    ) -> None:
        self._layout = Layout(action_space, "action")
        self.rule = MaskRule.over(self._layout.fields)
        self._mask_part = None if mask_key is None else tree.find(observation_space, mask_key)
        # An environment with the same seed must not draw the same numbers.
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._level = level
        scale = ActionScale(self._layout)
        self._lows = scale.split((scale.centre - scale.radius)[None])
        self._spans = scale.split(2 * scale.radius[None])

    def reset(self) -> None:
        """It has no memory."""

    def act(self, obs: Any, deterministic: bool = False, action_mask: Any = None, reward: Any = None) -> Any:
        """As `Policy.act`."""
        masks = None if action_mask is None else action_mask[None]
        allowed = self._allowed(masks, [self._mask_in(obs)] if self._mask_part else None)
        self.rule.refuse_empty_rows(NUMPY_OPS, allowed)
        return batches.unstack(self._layout.space, self.choose(1, allowed))[0]

    def step(
        self,
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_mask: Any = None,
        reward: Any = None,
    ) -> Decision:
        """As `Policy.step`, with no log-probabilities. It needs `episode_start`."""
        allowed = self.allowed(obs, action_mask)
        if allowed is not None:  # A vector environment may show a terminal state where it is about to reset.
            self.rule.refuse_empty_rows(NUMPY_OPS, allowed | episode_start[:, None])
        return Decision(self.choose(len(episode_start), allowed), np.zeros(0), {})

    def allowed(self, obs: Any, masks: Array | None) -> Array | None:
        """Return booleans `[B, flags]`, from a batch of observations and its `masks`. None if nothing is masked."""
        if self._mask_part is None:
            return self._allowed(masks, None)
        path, space = self._mask_part
        part = tree.get(obs, path)
        if isinstance(space, spaces.Sequence):
            return self._allowed(masks, [self._flags_of_items(items) for items in part])
        return self._allowed(masks, np.hstack([x.reshape(len(x), -1) for x in batches.leaves(part)]))

    def choose(self, count: int, allowed: Array | None) -> Any:
        """Return `count` actions as a batch, each among those that its row of `allowed` lets through."""
        actions = []
        first_flag = 0
        for field, low, span in zip(self._layout.fields, self._lows, self._spans, strict=True):
            shape = (count, *field.shape)
            shares = self._rng.random(shape) if self._level is None else np.full(shape, self._level)
            if field.dtype.kind == "f":
                values = low + shares * span
            else:
                values = np.minimum(np.floor(low + shares * (span + 1)), field.high)
            if allowed is not None and field.path in self.rule.leaves:
                values = self._obeying(field, values, allowed[:, first_flag:])
                first_flag += sum(self.rule.leaves[field.path])
            actions.append(field.clip_to_space(values))
        return self._layout.nest(actions)

    def _obeying(self, field: Field, values: Array, allowed: Array) -> Array:
        """Return `values [B, ...]`, with a random allowed choice in the place of each masked one."""
        choices = (values - field.low).astype(np.int64).reshape(len(values), -1)
        rows = np.arange(len(values))
        for component, count in enumerate(self.rule.leaves[field.path]):
            flags, allowed = allowed[:, :count], allowed[:, count:]
            scores = self._rng.random(flags.shape)
            scores[rows, choices[:, component]] = 1
            choices[:, component] = np.where(flags, scores, -1).argmax(axis=1)
        return np.asarray(choices.reshape(values.shape) + field.low)

    def _mask_in(self, obs: Any) -> Array:
        assert self._mask_part is not None
        path, space = self._mask_part
        part = tree.get(obs, path)
        if isinstance(space, spaces.Sequence):
            return self._flags_of_items(part)
        return np.concatenate([*batches.leaves(part)], axis=None)

    def _flags_of_items(self, items: Any) -> Array:
        assert self._mask_part is not None and isinstance(self._mask_part[1], spaces.Sequence)
        length = len(next(batches.leaves(items))) if self._mask_part[1].stack else len(items)
        return np.arange(self.rule.size) < length

    def _allowed(self, masks: Array | None, in_observation: Any) -> Array | None:
        given = [np.asarray(flags) for flags in (masks, in_observation) if flags is not None]
        whole = [self.rule.gather(NUMPY_OPS, flags, (len(flags),)) != 0 for flags in given]
        return np.logical_and.reduce(whole) if whole else None


def constant_levels(action_space: Space) -> dict[str, float]:
    """Return the `level` of each constant action that is worth trying, by its name."""
    if not isinstance(action_space, spaces.Discrete):
        is_binary = all(
            field.dtype.kind != "f" and (field.high <= field.low + 1).all()
            for field in Layout(action_space, "action").fields
        )
        return {"lowest": 0.0, **({} if is_binary else {"middle": 0.5}), "highest": 1.0}
    count = int(action_space.n)
    choices = np.linspace(0, count - 1, min(count, _MOST_CONSTANT_CHOICES)).round().astype(int).tolist()
    return {str(action_space.start + choice): (choice + 0.5) / count for choice in choices}
