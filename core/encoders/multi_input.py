"""Encoders made of other encoders: `multi_input` for nested spaces, `set` for sequences."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from twinrl.core.encoders.joined import JoinedEncoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import (
    ENCODERS,
    IGNORE,
    Encoded,
    Encoder,
    Survey,
    build_encoder,
    resolve_encoder,
)
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import canonical_word, text_keys
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import AsDict, chosen_by


def _encoder_or_ignore(value: Any) -> Any:
    word = value.get("type") if isinstance(value, Mapping) and len(value) == 1 else value
    return IGNORE if isinstance(word, str) and canonical_word(word) == IGNORE else Encoder.choose(value)


@ENCODERS.register("multi_input")
class MultiInput(JoinedEncoder):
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
