"""The preprocessors that a run gives a spec which names none, so that no input reaches a layer in its own units."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.encoders.graphs import OBS, Graph, parts_read_exactly
from twinrl.core.encoders.multi_input import MultiInput
from twinrl.core.encoders.sets import Set
from twinrl.core.graph.encoder import ENCODERS
from twinrl.core.graph.layer import LAYERS
from twinrl.core.model.observations import value_encoder
from twinrl.core.model.spec import ModelSpec
from twinrl.core.preprocessors.normalize import Normalize
from twinrl.core.preprocessors.scale_features import ScaleFeatures
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, segment
from twinrl.core.specs.places import within
from twinrl.training.config.reading import plain

_WIDEST_TELLING_SPAN = 2.0**16
"""Bounds wider than 16 bits are usually just those of the number type, and say nothing of the pixels."""
_SMALLEST_IMAGE_SIDE = 8


def default_preprocessors(spec: ModelSpec, observations: Layout) -> list[dict[str, Any]]:
    """Return the preprocessors that bring every `Box` to about unit size.

    An image goes from its bounds to [0, 1] where those tell its range. Any other `Box` is normalised.

    Args:
        spec: Its encoders may need some inputs as they are.
        observations: What the encoders see.
    """
    pieces = set(_types_within(plain([spec.encoder, spec.value_tower])))
    if "scale_features" in pieces:  # Its columns are written in the observation's own units.
        return []

    preprocessors: list[dict[str, Any]] = []
    boxes = [
        field for field in observations.fields if isinstance(field.space, spaces.Box) and not field.scaled
    ]
    exact = [part for encoder in (spec.encoder, value_encoder(spec)) for part in _read_exactly(encoder, OBS)]
    to_normalize = []
    for field in boxes:
        if any(within(field.name, part) for part in exact):
            continue
        if field.dtype.kind == "b" or (field.dtype.kind in "iu" and _may_read_indices(pieces)):
            continue
        if not _is_image_with_a_range(field):
            to_normalize.append(field)
        elif (low := float(field.low.min()), high := float(field.high.max())) != (0, 1):
            column = {"center": low, "scale": high - low}
            preprocessors.append({"type": ScaleFeatures, "key": _key(field.path), "columns": [column]})
    if to_normalize == boxes and boxes:
        preprocessors.append({"type": Normalize})
    elif to_normalize:
        # A key cannot name a part of a Sequence's items.
        paths = [field.path if field.length is None else field.length.path[:-1] for field in to_normalize]
        preprocessors.append({"type": Normalize, "keys": list(map(_key, dict.fromkeys(paths)))})
    return preprocessors


def has_extras_to_normalize(spec: ModelSpec) -> bool:
    """Return whether the model takes candidates or previous rewards, and nothing in it needs them as they are."""
    assert spec.head is not None
    options = ("candidate_encoder", "candidates")
    of_candidates = plain([getattr(head, name, None) for head in spec.head.branches() for name in options])
    pieces = set(_types_within(of_candidates))
    if "scale_features" in pieces or _may_read_indices(pieces):
        return False
    memories = (spec.memory, getattr(spec.value_tower, "memory", None))
    return bool(spec.head.candidate_keys()) or any(each and each.prev_rewards for each in memories)


def _may_read_indices(pieces: set[str]) -> bool:
    """Return whether there is an embedding among these types, or a user's own piece."""
    return "embedding" in pieces or not pieces <= {*ENCODERS.builtin, *LAYERS.builtin}


def _read_exactly(encoder: object, root: str) -> Iterator[str]:
    """Yield the parts that an encoder of the part `root` takes for masks or indices, by their dotted names."""
    if isinstance(encoder, Graph):
        yield from (root + part.removeprefix(OBS) for part in parts_read_exactly(encoder.layers))
    elif isinstance(encoder, Set):
        yield from [root] * any(_read_exactly(encoder.element, root))
    elif isinstance(encoder, MultiInput):
        for name, inner in encoder.inputs.items():
            for member in next((group for group in encoder.share if name in group), (name,)):
                yield from _read_exactly(inner, f"{root}.{segment(member)}")


def _key(path: Path) -> list[str]:
    return [str(part) for part in path]


def _is_image_with_a_range(field: Field) -> bool:
    """Return whether a field is a picture, a grey frame or a stack of frames, whose bounds tell its values' size."""
    shape = field.leaf_shape
    # A narrow matrix is more likely a table of features.
    is_image = len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE_SIDE)
    if not is_image or field.length is not None or np.ndim(field.compact_low) or np.ndim(field.compact_high):
        return False
    return 0 < float(field.high.max()) - float(field.low.min()) <= _WIDEST_TELLING_SPAN


def _types_within(spec: Any) -> Iterator[str]:
    """Yield the `type` of an encoder or a layer, and of each one inside it."""
    if isinstance(spec, Mapping):
        if isinstance(spec.get("type"), str):
            yield spec["type"].removeprefix("twinrl.")
        spec = [part for key, part in spec.items() if key not in ("init", "memory")]
    if isinstance(spec, list):
        for part in spec:
            yield from _types_within(part)
