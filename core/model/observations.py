"""Which parts of an observation a model reads, and which of them its encoder sees."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from twinrl.core.errors import InputError, SpecError
from twinrl.core.graph.encoder import Survey
from twinrl.core.graph.masks import MaskRule
from twinrl.core.model.spec import ModelSpec
from twinrl.core.spaces import tree
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.places import at

_MASK_NAME = re.compile("mask|legal|(valid|avail|allowed).*action", re.IGNORECASE)


def split_observation(
    spec: ModelSpec, space: Space, actions: Layout
) -> tuple[Layout, Layout, Sequence[Field]]:
    """All that is read; what the encoder sees; and the fields that hold the mask."""
    found, reads, mask_path = Survey(), {}, None
    list(tree.leaves(space))  # Refuses a space that is nested too deep, before anything recurses into it.
    if spec.encoder is not None:
        with at("encoder"):
            spec.encoder.survey(space, (), found)
    if spec.head is not None:
        with at("head"):
            reads = spec.head.survey(space, actions, found)
    if spec.mask_key is not None:
        with at("mask_key"):
            mask_path = tree.find(space, spec.mask_key)[0]
        reads[mask_path] = False
    read = Layout(tree.select(space, _except(space, found.ignored, list(reads)), found.lengths))
    hidden = found.ignored | {path for path, visible in reads.items() if not visible}
    seen = Layout(tree.select(space, hidden, found.lengths))
    if not seen.fields:
        raise SpecError("the encoder has nothing to see: every part is ignored, a mask or the candidates.")
    mask = [field for field in read.fields if mask_path is not None and _inside(field.path, mask_path)]
    return read, seen, mask


def _inside(path: Path, part: Path) -> bool:
    return path[: len(part)] == part


def _except(space: Space, ignored: set[Path], needed: list[Path]) -> set[Path]:
    """`ignored`, less what the head or the mask needs from it."""
    kept = {part for part in ignored if any(_inside(path, part) for path in needed)}
    others = {path for path, _ in tree.leaves(space) if any(_inside(path, part) for part in kept)}
    return (ignored - kept) | {path for path in others if not any(_inside(path, part) for part in needed)}


def check_mask(read: Layout, key: Any, fields: Sequence[Field], rule: MaskRule | None) -> None:
    """The part at `key` must be a mask as a call would take it."""
    with at("mask_key"):
        if rule is None or rule.refusal:
            raise SpecError(f"this model takes no mask: {rule.refusal if rule else 'it has no head'}.")
        if not fields or any(field.length or not field.shape for field in fields):
            raise SpecError(
                "must name a MultiBinary, a Box or a MultiDiscrete of 0 and 1, or a Tuple or Dict of them."
            )
        nested = (
            fields[0] if len(fields) == 1 else tree.get(read.nest(read.fields), tree.find(read.space, key)[0])
        )
        try:
            parts = rule.parts(nested, 0)
        except InputError as error:
            raise SpecError(
                f"a mask of several parts must be nested as the action space is. {error}"
            ) from None
        for field, width in parts:
            if field is None or field.size != width:
                raise SpecError(
                    f"a part of it holds {field.size if field else 0} flags, for {width} choices."
                )


def warn_of_unused_mask(read: Layout, rule: MaskRule) -> None:
    """Taken for features, a mask trains with no error, and the model goes on choosing masked actions."""
    for field in () if rule.refusal else read.fields:
        if field.path and field.size == rule.size and _MASK_NAME.search(str(field.path[-1])):
            warnings.warn(
                f"{field.name} looks like an action mask, but is read as features. To apply it, give the model "
                f"mask_key: {'.'.join(map(str, field.path))}. If it is not one, say mask_key: null.",
                stacklevel=1,
            )
