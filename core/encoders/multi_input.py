"""The `multi_input` encoder, for a `Dict` or a `Tuple`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from twinrl.core.encoders.joined import JoinedEncoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import (
    ENCODERS,
    IGNORE,
    BuiltEncoder,
    Encoder,
    ObservationUse,
    build_encoder,
    resolve_encoder,
)
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Nest, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import canonical_word, text_keys
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import AsDict, chosen_by


def _encoder_or_ignore(entry: object) -> Encoder | str:
    name = entry.get("type") if isinstance(entry, Mapping) and len(entry) == 1 else entry
    if isinstance(name, str) and canonical_word(name) == IGNORE:
        return IGNORE
    return Encoder.choose(entry)


_EncoderOrIgnore = Annotated[Any, chosen_by(_encoder_or_ignore), AsDict]


@ENCODERS.register("multi_input")
class MultiInput(JoinedEncoder):
    """Gives each part of a `Dict` or `Tuple` its own encoder, and concatenates their features."""

    inputs: Annotated[dict[str, _EncoderOrIgnore], BeforeValidator(text_keys)] = Field(default_factory=dict)
    """By key or index, an encoder or `ignore`. A part that is left out gets its default encoder."""

    def declare_use(self, space: Space, path: Path, use: ObservationUse) -> None:
        if tree.children(space) is None:  # A preprocessor may yet give it parts.
            return
        for name, encoder in self.inputs.items():
            with at("inputs", name):
                if encoder == IGNORE:
                    key, _ = tree.find_child(space, name)
                    use.ignored.add((*path, key))
                elif _has_child(space, name):
                    key, part = tree.find_child(space, name)
                    encoder.declare_use(part, (*path, key), use)

    def resolve(self, space: Space) -> Self:
        parts = _parts(space)
        resolved: dict[str, Encoder | str] = {}
        written: dict[str, Encoder] = {}
        for name, encoder in self.inputs.items():
            if encoder == IGNORE:
                resolved[name] = IGNORE
            elif tree.children(space) is None:
                written[name] = encoder
            else:
                with at("inputs", name):
                    key, _ = tree.find_child(space, name)
                written[str(key)] = encoder

        for name in written:
            if name not in parts:
                with at("inputs", name):
                    raise SpecError(
                        "the encoder does not see this part: it is absent, a mask or the candidates."
                    )
        for name, (_, part) in parts.items():
            if name not in resolved:
                with at("inputs", name):
                    resolved[name] = resolve_encoder(written.get(name), part, inner=True)
        return self.replace(inputs=resolved)

    def build(self, scope: Scope, space: Space) -> BuiltEncoder:
        branches = []
        joined_size = 0
        for name, (path, part) in _parts(space).items():
            if self.inputs[name] == IGNORE:
                continue
            with at("inputs", name):
                encode, size = build_encoder(scope.child("inputs", name), self.inputs[name], part)
            branches.append((path, encode))
            joined_size += size
        if not branches:
            raise SpecError("every part is ignored, so nothing is left to encode.")
        hidden, output_size = self.build_hidden(scope, joined_size)

        def forward(call: Call, obs: Nest) -> Tensor:
            features = [encode(call, tree.get(obs, path)) for path, encode in branches]
            return hidden(call, call.ops.concat(features))

        return forward, output_size


def _has_child(space: Space, name: str) -> bool:
    try:
        tree.find_child(space, name)
    except SpecError:
        return False
    return True


def _parts(space: Space) -> dict[str, tuple[Path, Space]]:
    """Return the path and space of each part that holds something to read. A plain space has one part, `obs`."""
    parts = tree.children(space)
    if parts is None:
        return {"obs": ((), space)}
    return {str(key): ((key,), part) for key, part in parts if any(tree.leaves(part))}
