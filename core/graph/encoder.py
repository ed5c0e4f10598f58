"""What every encoder is, and which one a space gets by default."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.layer import as_promised
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.images import is_image
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import Options
from twinrl.core.specs.registry import AsDict, Piece, Registry, check_built, chosen_by

Encoded = tuple[Forward, int]
IGNORE = "ignore"
ENCODERS: Registry["Encoder"] = Registry("encoder", "register_model", reserved=[IGNORE])


@dataclass
class Survey:
    """What an encoder says about the raw observation: parts that it ignores, and lengths of sequences."""

    ignored: set[Path] = field(default_factory=set)
    lengths: dict[Path, int] = field(default_factory=dict)


class Encoder(Piece):
    """Observations to features. Its fields are its options in a spec."""

    registry = ENCODERS

    def build(self, scope: Scope, space: Space) -> Encoded:
        """Return `forward(call, obs)`, which gives `[N, features]`, and the number of features.

        `obs` is nested as `space` is: ints for discrete leaves, unscaled floats for the rest.
        """
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")

    def resolve(self, space: Space) -> Self:
        """This encoder with every option that follows from `space` filled in."""
        return self

    def sized(self, scores: int) -> Self:
        """Under `output_layer: false`, this encoder once it is told how many scores it must give."""
        return self

    def survey(self, space: Space, path: Path, found: Survey) -> None:
        """Note what must be known before the observation is read. A `max_length` option bounds every `Sequence`."""
        for inner, leaf in tree.leaves(space, path):
            if isinstance(leaf, spaces.Sequence) and hasattr(self, "max_length"):
                found.lengths[inner] = self.max_length


ENCODERS.base = Encoder
EncoderSpec = Annotated[Encoder, chosen_by(Encoder.choose), AsDict]


class _Given(Options):
    encoder: EncoderSpec | None


def read_encoder(spec: Any) -> Encoder | None:
    return _Given(encoder=spec).encoder


def resolve_encoder(encoder: Encoder | None, space: Space, inner: bool = False) -> Encoder:
    """`encoder`, or the default for `space`, resolved. An `inner` default adds no dense layers of its own."""
    if encoder is None:
        hidden = {"hidden": () if inner else (64, 64)}
        if is_image(space):
            encoder = Encoder.choose("cnn")
        elif isinstance(space, spaces.Sequence):
            encoder = Encoder.choose({"type": "set", **hidden})
        elif any(is_image(leaf) or isinstance(leaf, spaces.Sequence) for _, leaf in tree.leaves(space)):
            encoder = Encoder.choose({"type": "multi_input", **hidden})
        else:
            encoder = Encoder.choose({"type": "mlp", **hidden})
    return encoder.resolve(space)


def build_encoder(scope: Scope, encoder: Encoder, space: Space) -> Encoded:
    forward, size = check_built(
        encoder, encoder.build(scope, space), "its number of features", operator.index
    )
    if encoder.type in ENCODERS.builtin:
        return forward, size
    name = f"{scope.name} (output)"
    scope.note(encoder.type, (size,))

    def checked(call: Call, obs: Any) -> Tensor:
        x = as_promised(call, forward(call, obs), (size,), name)
        call.record(name, x)
        return x

    return checked, size
