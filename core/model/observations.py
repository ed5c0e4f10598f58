"""Which parts of an observation a model reads, which of them its encoder sees, and which hold the mask."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from twinrl.core.errors import InputError, SpecError
from twinrl.core.graph.encoder import ObservationUse
from twinrl.core.graph.masks import MaskRule
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Path, Space
from twinrl.core.specs.places import at

_MASK_NAME = re.compile("mask|legal|(valid|avail|allowed).*action", re.IGNORECASE)


class ObservationParts(NamedTuple):
    """An observation space, divided by its use.

    Attributes:
        read: Everything that the model reads.
        encoded: What the encoder sees of that.
        mask_fields: The fields that hold the action mask.
    """

    read: Layout
    encoded: Layout
    mask_fields: Sequence[Field]


def split_observation(spec: ModelSpec, space: Space, actions: Layout) -> ObservationParts:
    """Divide the observation `space` by how the encoder, the head and the mask of `spec` use it."""
    tree.check_depth(space)
    use = ObservationUse()
    if spec.encoder is not None:
        with at("encoder"):
            spec.encoder.declare_use(space, (), use)
    if spec.head is not None:
        with at("head"):
            spec.head.declare_use(space, actions, use)
    mask_path = None
    if spec.mask_key is not None:
        with at("mask_key"):
            mask_path, _ = tree.find(space, spec.mask_key)
        use.require(mask_path, encoder_sees=False)

    read = Layout(tree.select(space, _unread_parts(space, use), use.max_lengths))
    encoded = Layout(tree.select(space, use.ignored | use.withheld, use.max_lengths))
    if not encoded.fields:
        raise SpecError("the encoder has nothing to see: every part is ignored, a mask or the candidates.")
    mask_fields = []
    if mask_path is not None:
        mask_fields = [field for field in read.fields if tree.is_inside(field.path, mask_path)]
    return ObservationParts(read, encoded, mask_fields)


def _unread_parts(space: Space, use: ObservationUse) -> set[Path]:
    """Return what the encoder ignores, less what the head or the mask requires from it."""
    unread = set()
    for ignored in use.ignored:
        if not any(tree.is_inside(required, ignored) for required in use.required):
            unread.add(ignored)
            continue
        for leaf_path, _ in tree.leaves(space):
            is_required = any(tree.is_inside(leaf_path, required) for required in use.required)
            if tree.is_inside(leaf_path, ignored) and not is_required:
                unread.add(leaf_path)
    return unread


def check_mask(read: Layout, key: Key, fields: Sequence[Field], rule: MaskRule | None) -> None:
    """Refuse a `mask_key` unless it names a mask of the form that a call would take.

    Args:
        read: Everything that the model reads.
        key: The spec's `mask_key`.
        fields: The fields under that key.
        rule: The form of the head's mask. None if the model has no head.
    """
    with at("mask_key"):
        if rule is None or rule.refusal:
            raise SpecError(f"this model takes no mask: {rule.refusal if rule else 'it has no head'}.")
        if not fields or any(field.length or not field.shape for field in fields):
            raise SpecError(
                "must name a MultiBinary, a Box or a MultiDiscrete of 0 and 1, or a Tuple or Dict of them."
            )

        # A field has a shape, so it can stand in for the array that it describes.
        mask = fields[0]
        if len(fields) > 1:
            path, _ = tree.find(read.space, key)
            mask = tree.get(read.nest(read.fields), path)
        try:
            parts = rule.parts(mask, batch_rank=0)
        except InputError as error:
            raise SpecError(
                f"a mask of several parts must be nested as the action space is. {error}"
            ) from None
        for field, width in parts:
            size = 0 if field is None else field.size
            if size != width:
                raise SpecError(f"a part of it holds {size} flags, for {width} choices.")


def warn_of_unused_mask(encoded: Layout, rule: MaskRule) -> None:
    """Warn of each field that the encoder sees and that has the name and the size of an action mask.

    Such a model would train with no error, and go on choosing masked actions.
    """
    if rule.refusal:
        return
    for field in encoded.fields:
        if field.path and field.size == rule.size and _MASK_NAME.search(str(field.path[-1])):
            warnings.warn(
                f"{field.name} looks like an action mask, but is read as features. To apply it, give the model "
                f"mask_key: {'.'.join(map(str, field.path))}. If it is not one, say mask_key: null.",
                stacklevel=1,
            )
