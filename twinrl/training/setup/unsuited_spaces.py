"""What a run adds to its default model for spaces that a spec's own defaults do not suit.

A spec's defaults scale only `uint8` images, and start a Gaussian policy at mean 0 and deviation 1. That learns
nothing from a depth image in millimetres, and never tries a thermostat's setting of 26.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.distributions.gaussian import Gaussian, GaussianOptions
from twinrl.core.graph.encoder import ENCODERS
from twinrl.core.model.plan import Plan
from twinrl.core.preprocessors.normalize import Normalize
from twinrl.core.preprocessors.scale_features import ScaleFeatures
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.training.default_model import STANDS_FOR_INFINITY, explores

# An image is left as it is if its pixels are no larger than this, and span no less than that.
_LARGEST_PIXEL = 10.0
_SMALLEST_PIXEL_SPAN = 0.1
# Bounds wider than 16 bits are usually just those of the number type, and say nothing of the pixels.
_WIDEST_TELLING_SPAN = 2.0**16
_SMALLEST_IMAGE_SIDE = 8
_SMALLEST_SIGNED_UNBOUNDED_SIDE = 32

_SCALING_LAYERS = ("scale_features", "embedding", "batch_norm", "layer_norm")


def image_preprocessors(observations: Layout) -> list[dict[str, Any]]:
    """Return the preprocessors that bring every badly scaled image to about unit size.

    An image goes from its bounds to [0, 1] where those tell its range, and is normalised where they do not.
    """
    preprocessors: list[dict[str, Any]] = []
    to_normalize = []
    for field in filter(_is_badly_scaled_image, observations.fields):
        low, high = _range(field)
        if field.length is not None:  # A key cannot name a part of a Sequence's items.
            to_normalize.append(_key(field.length.path[:-1]))
        elif _has_one_range(field) and high - low <= _WIDEST_TELLING_SPAN:
            column = {"center": low, "scale": high - low}
            preprocessors.append({"type": ScaleFeatures, "key": _key(field.path), "columns": [column]})
        else:
            to_normalize.append(_key(field.path))
    if to_normalize:
        preprocessors.append({"type": Normalize, "keys": to_normalize})
    return preprocessors


def warn_of_unsuited_spaces(plan: Plan) -> None:
    """Warn of each image that the model leaves badly scaled, and each action range that it will not explore."""
    encoded = plan.critic_view
    for field in encoded.fields:
        if _is_badly_scaled_image(field) and not _may_scale(plan, encoded.space, field):
            low, high = _range(field)
            warnings.warn(
                f"{field.name} is a {field.dtype} image with values from {low:g} to {high:g}, and the model "
                "does not scale it, so it may learn nothing. Give the model `preprocessors: [normalize]`.",
                stacklevel=1,
            )
    for factor in plan.acting_head().factors.factors:
        box, options = factor.layout.space, factor.options
        if factor.cls is not Gaussian:
            continue
        assert isinstance(box, spaces.Box) and isinstance(options, GaussianOptions)
        deviation = math.exp(options.log_std_init)
        if not options.rescale and not explores(box, deviation) and not explores(box, 1.0):
            warnings.warn(
                f"{tree.dotted('action', factor.path)} is a {box!s:.120}, but the model's Gaussian starts at "
                f"mean 0 and deviation {deviation:.3g}, so it will hardly explore that range. "
                "Give the head `distribution: squashed_gaussian`.",
                stacklevel=1,
            )


def _range(field: Field) -> tuple[float, float]:
    return float(field.low.min()), float(field.high.max())


def _has_one_range(field: Field) -> bool:
    """Return whether all entries of the field have the same bounds."""
    return np.ndim(field.compact_low) == 0 and np.ndim(field.compact_high) == 0


def _key(path: Path) -> list[str]:
    return [str(part) for part in path]


def _is_badly_scaled_image(field: Field) -> bool:
    if field.scaled or not _is_image(field):
        return False
    low, high = _range(field)
    return high > low and (max(-low, high) > _LARGEST_PIXEL or high - low < _SMALLEST_PIXEL_SPAN)


def _is_image(field: Field) -> bool:
    """Return whether a field is a picture, a grey frame or a stack of frames, in any number type."""
    shape = field.leaf_shape
    if not isinstance(field.space, spaces.Box) or len(shape) not in (2, 3, 4):
        return False
    if len(shape) > 2:
        return True
    # A matrix may as well be a table of features. Those tend to be narrow, or to have bounds for each column.
    signed_unbounded = _range(field)[0] < -STANDS_FOR_INFINITY
    smallest_side = _SMALLEST_SIGNED_UNBOUNDED_SIDE if signed_unbounded else _SMALLEST_IMAGE_SIDE
    return _has_one_range(field) and min(shape) >= smallest_side


def _may_scale(plan: Plan, encoded: Space, field: Field) -> bool:
    """Return whether the spec scales the field, or has a user's piece that might."""
    for step in plan.spec.preprocessors:
        if isinstance(step, Normalize) and step.keys is not None:
            keys = step.keys
        elif isinstance(step, ScaleFeatures):
            keys = (step.key,)
        else:
            return True
        paths = [tree.find(encoded, key)[0] for key in keys]
        if any(field.path[: len(path)] == path for path in paths):
            return True
    encoder = plan.spec.encoder
    assert encoder is not None
    return not ENCODERS.is_builtin(type(encoder)) or any(
        kind in _SCALING_LAYERS for kind in _types_within(encoder.to_dict())
    )


def _types_within(spec: Any) -> Iterator[Any]:
    """Yield the `type` of a piece and of every piece inside it."""
    if isinstance(spec, Mapping):
        yield spec.get("type")
        spec = list(spec.values())
    if isinstance(spec, list):
        for part in spec:
            yield from _types_within(part)
