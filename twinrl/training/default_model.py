"""What algorithms make their default models from."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces

from twinrl.core.distributions.bounded import bounded_components
from twinrl.core.graph.encoder import Encoder
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Space

# A Gaussian suits a range that holds this share of its first draws, and ends within this many deviations.
_LEAST_SHARE_INSIDE = 0.1
_FARTHEST_BOUND = 5.0
STANDS_FOR_INFINITY = 1e9


def relu_network(encoder: Encoder, hidden: Sequence[int]) -> Encoder:
    """Return a default encoder as value-based algorithms have it: on vectors, ReLU layers of these sizes."""
    if encoder.type != "mlp":
        return encoder
    return encoder.replace(hidden=hidden, activation="relu", init="fan_in_uniform")


def explores(box: spaces.Box, deviation: float) -> bool:
    """Return whether a Gaussian around 0 covers every bounded component of `box`."""
    bounded = bounded_components(box)
    for low, high in set(zip(box.low[bounded].tolist(), box.high[bounded].tolist(), strict=True)):
        farthest = max(-low, high)
        if low <= 0 <= high and farthest >= STANDS_FOR_INFINITY:
            continue
        share_inside = _normal_cdf(high / deviation) - _normal_cdf(low / deviation)
        if share_inside < _LEAST_SHARE_INSIDE or farthest > _FARTHEST_BOUND * deviation:
            return False
    return True


def _normal_cdf(x: float) -> float:
    return 0.5 * (1 + math.erf(x / math.sqrt(2)))


def for_each_box(space: Space, choose: Callable[[spaces.Box], Any]) -> Any:
    """Return `choose(box)` for each `Box`, nested as `space` is. Parts with no choice are left out."""
    parts = tree.children(space)
    if parts is None:
        return choose(space) if isinstance(space, spaces.Box) else None
    chosen = {str(key): for_each_box(part, choose) for key, part in parts}
    return {key: choice for key, choice in chosen.items() if choice is not None} or None
