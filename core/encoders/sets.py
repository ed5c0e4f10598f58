"""The `set` encoder, for a `Sequence`."""

from typing import Annotated, Any, Literal, Self

from gymnasium import spaces
from pydantic import Field

from twinrl.core.encoders.joined import JoinedEncoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import (
    ENCODERS,
    Encoded,
    Encoder,
    EncoderSpec,
    Survey,
    build_encoder,
    resolve_encoder,
)
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Padded, Path, Space
from twinrl.core.specs.options import AnyCase, Size
from twinrl.core.specs.places import at


def build_elements(scope: Scope, encoder: Encoder, space: Padded) -> Encoded:
    """Encode each item of a padded sequence. The forward gives `[N, max_length, size]` and bools `[N, max_length]`."""
    layout, count = Layout(space.feature_space), space.max_length
    element, size = build_encoder(scope.child(repeat=count), encoder, space.feature_space)

    def forward(call: Call, sequence: Any) -> tuple[Tensor, Tensor]:
        ops, outer = call.ops, call.valid
        present = ops.arange(count) < sequence["length"][:, None]
        columns = zip(layout.fields, layout.flatten(sequence["values"]), strict=True)
        items = layout.nest([ops.reshape(column, (-1, *field.shape)) for field, column in columns])
        call.valid = ops.reshape(present if outer is None else present & outer[:, None], (-1,))
        encoded = element(call, items)
        call.valid = outer
        return ops.reshape(encoded, (-1, count, size)), present

    return forward, size


def _only_sequence(space: Space) -> tuple[Path, Any] | None:
    found = list(tree.leaves(space))
    return found[0] if len(found) == 1 and isinstance(found[0][1], spaces.Sequence) else None


@ENCODERS.register("set")
class Set(JoinedEncoder):
    """One encoder for every item of a `Sequence`, pooled (Zaheer et al., 2017). An empty one pools to zeros."""

    max_length: Annotated[Size, Field(le=1_000_000)] = tree.DEFAULT_MAX_LENGTH
    element: EncoderSpec | None = None
    pool: Annotated[Literal["mean", "sum", "max"], AnyCase] = "mean"

    def survey(self, space: Space, path: Path, found: Survey) -> None:
        for inner, leaf in tree.leaves(space, path):
            if isinstance(leaf, spaces.Sequence):
                found.lengths[inner] = self.max_length
                if self.element is not None and _only_sequence(space):
                    with at("element"):
                        self.element.survey(leaf.feature_space, (*inner, "values"), found)

    def resolve(self, space: Space) -> Self:
        found = _only_sequence(space)
        if found is None:
            raise SpecError(
                f"a set needs one Sequence, but the space is {space!s:.200}. "
                "For a Sequence among other leaves, use multi_input."
            )
        sequence = found[1]
        if "max_length" in self.model_fields_set and self.max_length != sequence.max_length:
            raise SpecError(
                f"max_length is {self.max_length}, but the Sequence is padded to {sequence.max_length}."
            )
        with at("element"):
            element = resolve_encoder(self.element, sequence.feature_space)
        return self.replace(element=element, max_length=sequence.max_length)

    def build(self, scope: Scope, space: Space) -> Encoded:
        path, sequence = next(tree.leaves(space))
        assert self.element is not None and isinstance(sequence, Padded)
        with at("element"):
            elements, size = build_elements(scope.child("element"), self.element, sequence)
        scope.child("pool").note(self.pool, (size,))
        dense, size = self.finish(scope, size)
        pool = _POOLS[self.pool]
        return lambda call, obs: dense(call, pool(call, elements(call, tree.get(obs, path)))), size


def _sum(call: Call, items: tuple[Tensor, Tensor]) -> Tensor:
    x, present = items
    return call.ops.sum(call.ops.where(present[..., None], x, 0.0), 1)


def mean_of_present(call: Call, items: tuple[Tensor, Tensor]) -> Tensor:
    """The mean of `x [N, L, size]` over the places where `present [N, L]`; zeros where there are none."""
    ops = call.ops
    return _sum(call, items) / ops.maximum(ops.sum(ops.cast(items[1]), 1, keepdims=True), 1.0)


def _max(call: Call, items: tuple[Tensor, Tensor]) -> Tensor:
    ops, (x, present) = call.ops, items
    return ops.where(present[:, :1], ops.max(ops.where(present[..., None], ops.cast(x), ops.lowest), 1), 0.0)


_POOLS: dict[str, Forward] = {"sum": _sum, "mean": mean_of_present, "max": _max}
