"""The `set` encoder, for a `Sequence`."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

from gymnasium import spaces
from pydantic import Field

from twinrl.core.encoders.attention import Attention
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import (
    ENCODERS,
    BuiltEncoder,
    Encoder,
    EncoderSpec,
    JoinedEncoder,
    ObservationUse,
    build_encoder,
    resolve_encoder,
)
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Padded, Path, Space
from twinrl.core.specs.options import AnyCase, Size
from twinrl.core.specs.places import at


class EncodedItems(NamedTuple):
    """The items of a padded sequence: `features [N, max_length, size]`, and booleans `exists [N, max_length]`."""

    features: Tensor
    exists: Tensor


def build_item_encoder(
    scope: Scope, encoder: Encoder, space: Padded
) -> tuple[Callable[[Call, Nest], EncodedItems], int]:
    """Build `encoder` to run on every item of a sequence of `space`, and return it with its number of features."""
    layout = Layout(space.feature_space)
    max_length = space.max_length
    encode, size = build_encoder(scope.child(repeat=max_length), encoder, space.feature_space)

    def forward(call: Call, sequence: Nest) -> EncodedItems:
        ops = call.ops
        exists = ops.arange(max_length) < sequence["length"][:, None]
        columns = zip(layout.fields, layout.flatten(sequence["values"]), strict=True)
        item_rows = layout.nest([ops.reshape(column, (-1, *field.shape)) for field, column in columns])
        valid = exists if call.valid is None else exists & call.valid[:, None]
        item_call = call.with_rows(call.batch_shape, ops.reshape(valid, (-1,)))
        features = encode(item_call, item_rows)
        return EncodedItems(ops.reshape(features, (-1, max_length, size)), exists)

    return forward, size


def masked_sum(ops: Ops, x: Tensor, exists: Tensor) -> Tensor:
    """Return the sum `[N, size]` of `x [N, L, size]` over the items for which `exists [N, L]` is true."""
    return ops.sum(ops.where(exists[..., None], x, 0.0), axis=1)


def masked_mean(ops: Ops, x: Tensor, exists: Tensor) -> Tensor:
    """As `masked_sum`, for the mean. A row with no items gives zeros."""
    total = masked_sum(ops, x, exists)
    count = ops.sum(ops.cast(exists), axis=1, keepdims=True)
    return total / ops.maximum(count, 1.0)


def masked_max(ops: Ops, x: Tensor, exists: Tensor) -> Tensor:
    """As `masked_sum`, for the maximum. The items that exist come first, and a row with none gives zeros."""
    has_items = exists[:, :1]
    largest = ops.max(ops.where(exists[..., None], ops.cast(x), ops.lowest), axis=1)
    return ops.where(has_items, largest, 0.0)


_POOLS = {"sum": masked_sum, "mean": masked_mean, "max": masked_max}


@ENCODERS.register("set")
class Set(JoinedEncoder):
    """Runs one encoder on every item of a `Sequence`, and pools the results (Zaheer et al., 2017).

    An empty sequence pools to zeros.
    """

    max_length: Annotated[Size, Field(le=1_000_000)] = tree.DEFAULT_MAX_LENGTH
    element: EncoderSpec | None = None
    """The encoder of one item."""
    attention: Attention | None = None
    """Lets the encoded items attend to each other before they are pooled."""
    pool: Annotated[Literal["mean", "sum", "max"], AnyCase] = "mean"
    with_length: bool = False
    """Whether the number of items, as a share of `max_length`, joins the pooled features."""

    def declare_use(self, space: Space, path: Path, use: ObservationUse) -> None:
        for leaf_path, leaf in tree.leaves(space, path):
            if not isinstance(leaf, spaces.Sequence):
                continue
            use.max_lengths[leaf_path] = self.max_length
            if self.element is not None and _only_sequence(space) is not None:
                with at("element"):
                    self.element.declare_use(leaf.feature_space, (*leaf_path, "values"), use)

    def resolve(self, space: Space) -> Self:
        sequence = _only_sequence(space)
        if not isinstance(sequence, Padded):
            raise SpecError(
                f"a set needs one Sequence, but the space is {space!s:.200}. "
                "For a Sequence among other leaves, use multi_input."
            )
        if "max_length" in self.model_fields_set and self.max_length != sequence.max_length:
            raise SpecError(
                f"max_length is {self.max_length}, but the Sequence is padded to {sequence.max_length}."
            )
        with at("element"):
            element = resolve_encoder(self.element, sequence.feature_space)
        return self.replace(element=element, max_length=sequence.max_length)

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        path, sequence = next(tree.leaves(space))
        assert self.element is not None and isinstance(sequence, Padded)
        with at("element"):
            encode_items, item_size = build_item_encoder(scope.child("element"), self.element, sequence)
        attend = None
        if self.attention is not None:
            with at("attention"):
                attention_scope = scope.child("attention")
                attend = self.attention.build(
                    attention_scope, sequence.max_length, item_size, self.activation
                )
        pool = _POOLS[self.pool]
        scope.child("pool").add_to_summary(self.pool, (item_size,))
        hidden, output_size = self.build_hidden(scope, item_size + self.with_length)

        def forward(call: Call, obs: Nest) -> Tensor:
            features, exists = encode_items(call, tree.get(obs, path))
            if attend is not None:
                features = attend(call, features, exists)
            ops = call.ops
            pooled = pool(ops, features, exists)
            if self.with_length:
                pooled = ops.concat([pooled, ops.mean(ops.cast(exists), axis=1, keepdims=True)])
            return hidden(call, pooled)

        return forward, output_size


def _only_sequence(space: Space) -> spaces.Sequence | None:
    """Return the `Sequence` that is the only leaf of `space`, however it is wrapped, or else None."""
    leaves = [leaf for _, leaf in tree.leaves(space)]
    if len(leaves) == 1 and isinstance(leaves[0], spaces.Sequence):
        return leaves[0]
    return None
