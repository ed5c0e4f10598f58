"""Which parts of an observation a model reads: those that its encoder sees, the mask, and the privileged ones."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from twinrl.core.errors import InputError, SpecError
from twinrl.core.graph.encoder import Encoder, ObservationUse
from twinrl.core.graph.masks import MaskRule
from twinrl.core.model.spec import ModelSpec, ValueTower
from twinrl.core.spaces import tree
from twinrl.core.spaces.agents import AGENT, agents_of
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Path, Space
from twinrl.core.specs.places import at

_MASK_NAME = re.compile("mask|legal|(valid|avail|allowed).*action", re.IGNORECASE)


class ObservationParts(NamedTuple):
    """An observation space, divided by its use.

    Attributes:
        read: Everything that the model reads.
        policy_view: What it reads to act: all but the privileged parts.
        encoded: What the policy's encoder sees of that.
        critic_view: What a value or a critic sees: `encoded`, the privileged parts, and the candidates that the
            value's encoder names.
        mask_fields: The fields that hold the action mask.
        privileged: Where the parts are that the policy must not see. A model that is itself a critic has none.
    """

    read: Layout
    policy_view: Layout
    encoded: Layout
    critic_view: Layout
    mask_fields: Sequence[Field]
    privileged: Sequence[Path]

    def privileged_fields(self) -> list[Field]:
        """Return the fields that are read, but not to act."""
        acting = {field.name for field in self.policy_view.fields}
        return [field for field in self.read.fields if field.name not in acting]

    def is_privileged(self, key: Key) -> bool:
        """Return whether `key` names a part of the observation of which only the value's encoder sees anything."""
        try:
            path, _ = tree.find(self.read.space, key)
        except SpecError:
            return False

        def is_in(view: Layout) -> bool:
            return any(tree.is_inside(field.path, path) for field in view.fields)

        return is_in(self.critic_view) and not is_in(self.encoded)


def split_observation(spec: ModelSpec, space: Space, actions: Layout) -> ObservationParts:
    """Divide the observation `space` by how the encoders, the head and the mask of `spec` use it."""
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
    if agents_of(space):  # Padding depends on it.
        use.require((AGENT,), encoder_sees=True)
    privileged = _find_privileged(spec, space, use, mask_path)
    value_use = ObservationUse()
    encoder = value_encoder(spec)
    if (
        (privileged or use.candidates)
        and encoder is not None
        and spec.head is not None
        and spec.head.has_value()
    ):
        with at("value_tower", "encoder"):
            encoder.declare_use(space, (), value_use)
    _declare_privileged_use(privileged, value_use, use)

    def view(left_out: set[Path]) -> Layout:
        return Layout(tree.select(space, left_out, use.max_lengths))

    read = view(_ignored_parts(space, use.ignored, but=use.required | set(privileged)))
    withheld = use.withheld - (use.candidates & use.named)
    if not view(use.ignored | withheld | set(privileged)).fields:
        withheld -= use.candidates
    encoded = view(use.ignored | withheld | set(privileged))
    if not encoded.fields:
        causes = "ignored, privileged" if privileged else "ignored"
        raise SpecError(f"the encoder has nothing to see: every part is {causes} or a mask.")
    policy_view = read
    critic_view = encoded
    if privileged:
        policy_view = view(_ignored_parts(space, use.ignored, but=use.required) | set(privileged))
    for_the_value = withheld & use.candidates & value_use.named
    if privileged or for_the_value:
        critic_view = view(_ignored_parts(space, use.ignored, but=privileged) | (withheld - for_the_value))
    mask_fields = []
    if mask_path is not None:
        mask_fields = [field for field in read.fields if tree.is_inside(field.path, mask_path)]
    return ObservationParts(read, policy_view, encoded, critic_view, mask_fields, privileged)


def _find_privileged(
    spec: ModelSpec, space: Space, use: ObservationUse, mask_path: Path | None
) -> list[Path]:
    """Return the path of each privileged part, and refuse one that acting needs."""
    head_kind = None if spec.head is None else spec.head.kind()
    is_critic = spec.head is not None and head_kind is None
    if spec.privileged and head_kind == "q":
        raise SpecError(
            "privileged: a Q head acts by its values, so it could not act without these parts, even with "
            "dueling. Use an actor_critic head, or a policy head beside a critic."
        )
    paths = []
    for index, key in enumerate(spec.privileged):
        with at("privileged", index):
            path, _ = tree.find(space, key)
            if is_critic:
                continue
            for required in use.required:
                if tree.is_inside(path, required) or tree.is_inside(required, path):
                    reader = "it is the action mask" if required == mask_path else "the head reads it"
                    raise SpecError(f"the policy needs {tree.dotted('obs', required)}, since {reader}.")
        paths.append(path)
    return paths


def _declare_privileged_use(
    privileged: Sequence[Path], value_use: ObservationUse, use: ObservationUse
) -> None:
    """Change `use` so that, inside the privileged parts, the value's encoder says what is ignored and padded."""
    for index, part in enumerate(privileged):
        if any(tree.is_inside(part, ignored) for ignored in value_use.ignored):
            raise SpecError(
                f"privileged[{index}]: the value's encoder ignores {tree.dotted('obs', part)}, so nothing would "
                "read it. Remove that `ignore`: a privileged part is hidden from the policy anyway."
            )
        use.ignored -= {path for path in use.ignored if tree.is_inside(path, part)}
        use.ignored |= {path for path in value_use.ignored if tree.is_inside(path, part)}
        use.max_lengths |= {
            path: n for path, n in value_use.max_lengths.items() if tree.is_inside(path, part)
        }


def value_encoder(spec: ModelSpec) -> Encoder | None:
    """Return the encoder of a separate value tower, before it is resolved. None is the default for its space."""
    if isinstance(spec.value_tower, ValueTower) and spec.value_tower.encoder is not None:
        return spec.value_tower.encoder
    takes_more_parts = spec.encoder is not None and spec.encoder.type in ("mlp", "multi_input")
    return spec.encoder if takes_more_parts or not spec.privileged else None


def _ignored_parts(space: Space, ignored: Collection[Path], but: Collection[Path]) -> set[Path]:
    """Return the `ignored` parts of `space`, less those in `but`."""
    left_out = set()
    for part in ignored:
        if not any(tree.is_inside(kept, part) for kept in but):
            left_out.add(part)
            continue
        for leaf_path, _ in tree.leaves(space):
            is_kept = any(tree.is_inside(leaf_path, kept) for kept in but)
            if tree.is_inside(leaf_path, part) and not is_kept:
                left_out.add(leaf_path)
    return left_out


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
        if len(fields) > 1 or rule.depends_on:
            path, _ = tree.find(read.space, key)
            mask = tree.get(read.nest(read.fields), path)
        try:
            parts = rule.parts(mask, batch_rank=0)
        except InputError as error:
            raise SpecError(
                f"a mask of several parts must be nested as the action space is. {error}"
            ) from None
        sizes = [0 if field is None else field.size for field, _ in parts]
        for size, (field, width) in zip(sizes, parts, strict=True):
            if size != width and (field is not None or sum(sizes) not in rule.sizes):
                raise SpecError(f"a part of it holds {size} flags, for {width} choices.")


def warn_of_unused_mask(encoded: Layout, rule: MaskRule) -> None:
    """Warn of each field that the encoder sees and that has the name and the size of an action mask.

    A run fills in the `mask_key`. A model that is built by hand is taken as written, so it chooses masked actions.
    """
    if rule.refusal:
        return
    for field in encoded.fields:
        if field.path and field.size in rule.sizes and _MASK_NAME.search(str(field.path[-1])):
            warnings.warn(
                f"{field.name} looks like an action mask, but is read as features. To apply it, give the model "
                f"mask_key: {'.'.join(map(str, field.path))}. If it is not one, say mask_key: null.",
                stacklevel=1,
            )
