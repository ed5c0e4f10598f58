"""A policy's action space, its distribution, and the previous actions that its memory takes."""

from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.bounded import bounded_components
from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space
from twinrl.interop.parts import Linear
from twinrl.interop.rllib.config import Config
from twinrl.interop.rllib.observations import outline
from twinrl.interop.saved_spaces import check_start, have_same_bounds

_NO_LIMIT = 1e30


def check_fit(saved: Space, given: Space) -> None:
    """Raise an `InputError` unless a policy for `saved` actions can act in an environment's `given` ones."""
    if outline(saved) != outline(given) or not have_same_bounds(saved, given):
        raise InputError(
            f"the policy acts in {saved!s:.200}, but the environment takes {given!s:.200}. "
            "Wrap it as in training, or leave --env out."
        )


def _is_integer_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "i"


class Actions:
    """RLlib's actions in the `original` space.

    Args:
        original: The environment's action space.
        config: The policy's.
        normalizes_by_default: What `normalize_actions` is if the config does not say.

    Attributes:
        space: The model's action space. A `Box` of whole numbers, which RLlib gives a categorical, is a
            `MultiDiscrete` in it.
    """

    def __init__(self, original: Space, config: Config, normalizes_by_default: bool) -> None:
        self._original = original
        self._config = config
        self._normalizes_by_default = normalizes_by_default
        self.space = original
        for path, leaf in tree.leaves(original):
            check_start(tree.dotted("action", path), leaf, "RLlib")
            if _is_integer_box(leaf):
                self.space = tree.put(self.space, path, self._as_choices(leaf))

    def _as_choices(self, box: Any) -> spaces.MultiDiscrete:
        self._config.note(
            "A Box of whole numbers is now a MultiDiscrete, since RLlib gives it a categorical."
        )
        counts = np.full(box.shape, int(box.high.max()) - int(box.low.min()) + 1)
        start = box.low if box.low.any() and self.are_normalized() else np.zeros_like(counts)
        return spaces.MultiDiscrete(counts, start=start)

    def are_normalized(self) -> bool:
        """Return whether the network's [-1, 1] is stretched over the bounds."""
        return bool(self._config.run_or_assumed("normalize_actions", self._normalizes_by_default))

    def _is_rescaled(self, box: Space) -> bool:
        if not isinstance(box, spaces.Box) or not box.is_bounded():
            return False
        if (np.all(box.low == -1) and np.all(box.high == 1)) or not self.are_normalized():
            return False
        if not bounded_components(box).all():
            raise UnsupportedError(
                f"normalize_actions: {box!s:.200} has a component with no range to scale to."
            )
        return True

    def gaussian(self, has_free_log_std: bool, log_std_limit: float | None) -> Any:
        """Return a head's `distribution`, with RLlib's diagonal Gaussian for each `Box`."""
        limit = min(log_std_limit or _NO_LIMIT, _NO_LIMIT)
        options = {"type": "gaussian", "min_log_std": -limit, "max_log_std": limit}
        options["log_std"] = "free" if has_free_log_std else "network"

        def for_part(space: Space) -> Any:
            parts = tree.children(space)
            if parts is None:
                return (
                    options | {"rescale": self._is_rescaled(space)} if isinstance(space, spaces.Box) else None
                )
            return {str(key): chosen for key, part in parts if (chosen := for_part(part))} or None

        return for_part(self.space)

    def squashed_gaussian(self, squash_mode: bool) -> Any:
        """Return SAC's `distribution`. Without `normalize_actions`, it gives actions in [-1, 1]."""
        if not isinstance(self.space, spaces.Box):
            return None
        bounds = None if self._is_rescaled(self.space) else [-1, 1]
        return {"type": "squashed_gaussian", "bounds": bounds, "squash_mode": squash_mode}

    def memory_options(self) -> dict[str, bool]:
        """Return how a memory takes previous actions: RLlib feeds back what the network gave."""
        boxes = [leaf for _, leaf in tree.leaves(self.space) if isinstance(leaf, spaces.Box)]
        return {
            "scale_actions": any(self._is_rescaled(box) for box in boxes),
            "clip_actions": not any((box.bounded_below | box.bounded_above).any() for box in boxes),
        }

    def previous(self) -> Linear:
        """Return the linear map from twinrl's encoding of a previous action to RLlib's.

        At an episode's start twinrl feeds zeros, and RLlib the one-hot of choice 0: the map's bias.
        """
        blocks: list[Linear] = []
        for _, leaf in tree.leaves(self._original):
            if _is_integer_box(leaf):  # RLlib feeds the choice's number.
                blocks += [
                    Linear(np.arange(n)[:, None], np.zeros(1)) for n in self._as_choices(leaf).nvec.flat
                ]
            elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                for count in np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec):
                    first: Array = np.eye(count)[0]
                    blocks.append(Linear(np.eye(count) - first, first))
            else:
                blocks.append(Linear.identity(spaces.flatdim(leaf)))
        return Linear.side_by_side(blocks)
