"""Encoders made of other encoders: `multi_input` for nested spaces, `set` for sequences."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from gymnasium import spaces
from pydantic import BeforeValidator, Field

from twinrl.core.errors import SpecError
from twinrl.core.networks.activations import Activation
from twinrl.core.networks.call import Call, Forward
from twinrl.core.networks.encoders import (
    ENCODERS,
    IGNORE,
    Encoded,
    Encoder,
    EncoderSpec,
    Survey,
    build_encoder,
    resolve_encoder,
)
from twinrl.core.networks.initializers import HIDDEN, Init
from twinrl.core.networks.scope import Scope, at
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Padded, Path, Space
from twinrl.core.specs.options import AnyCase, Size, Sizes, canonical_word, text_keys
from twinrl.core.specs.registry import AsDict, chosen_by


def _encoder_or_ignore(value: Any) -> Any:
    word = value.get("type") if isinstance(value, Mapping) and len(value) == 1 else value
    return IGNORE if isinstance(word, str) and canonical_word(word) == IGNORE else Encoder.choose(value)


class _Joined(Encoder):
    """Ends in optional dense layers."""

    hidden: Sizes = ()
    activation: Activation = "relu"
    layer_norm: bool = False
    init: Init = HIDDEN

    def finish(self, scope: Scope, inputs: int) -> Encoded:
        return scope.hidden(inputs, self.hidden, self.activation, self.init, self.layer_norm)


@ENCODERS.ships("multi_input")
class MultiInput(_Joined):
    """An encoder for each part of a `Dict` or `Tuple`, side by side."""

    inputs: Annotated[
        dict[str, Annotated[Any, chosen_by(_encoder_or_ignore), AsDict]], BeforeValidator(text_keys)
    ] = Field(default_factory=dict)

    def survey(self, space: Space, path: Path, found: Survey) -> None:
        if tree.children(space) is None:  # A preprocessor may yet give it parts.
            return
        for name, encoder in self.inputs.items():
            with at("inputs", name):
                if encoder == IGNORE:
                    found.ignored.add((*path, tree.find_child(space, name)[0]))
                elif _has_child(space, name):
                    key, part = tree.find_child(space, name)
                    encoder.survey(part, (*path, key), found)

    def resolve(self, space: Space) -> Self:
        inputs: dict[str, Any] = {name: IGNORE for name, encoder in self.inputs.items() if encoder == IGNORE}
        parts, given = _parts(space), {}
        for name, encoder in self.inputs.items():
            with at("inputs", name):
                if encoder != IGNORE and tree.children(space) is not None:
                    given[str(tree.find_child(space, name)[0])] = encoder
                elif encoder != IGNORE:
                    given[name] = encoder
        for name in given.keys() - parts.keys():
            with at("inputs", name):
                raise SpecError("the encoder does not see this part: it is absent, a mask or the candidates.")
        for name, (_, part) in parts.items():
            if name not in inputs:
                with at("inputs", name):
                    inputs[name] = resolve_encoder(given.get(name), part, inner=True)
        return self.replace(inputs=inputs)

    def build(self, scope: Scope, space: Space) -> Encoded:
        branches, total = [], 0
        for name, (path, part) in _parts(space).items():
            if self.inputs[name] != IGNORE:
                with at("inputs", name):
                    branch, size = build_encoder(scope.child("inputs", name), self.inputs[name], part)
                branches.append((path, branch))
                total += size
        if not branches:
            raise SpecError("every part is ignored, so nothing is left to encode.")
        dense, size = self.finish(scope, total)

        def forward(call: Call, obs: Any) -> Tensor:
            return dense(
                call, call.ops.concat([branch(call, tree.get(obs, path)) for path, branch in branches])
            )

        return forward, size


def _has_child(space: Space, name: str) -> bool:
    try:
        tree.find_child(space, name)
    except SpecError:
        return False
    return True


def _parts(space: Space) -> dict[str, tuple[Path, Space]]:
    """The parts that hold something to read. A plain space is its own only part, `obs`."""
    parts = tree.children(space)
    if parts is None:
        return {"obs": ((), space)}
    return {str(key): ((key,), part) for key, part in parts if any(tree.leaves(part))}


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


@ENCODERS.ships("set")
class Set(_Joined):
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
