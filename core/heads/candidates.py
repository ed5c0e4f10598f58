"""Heads that choose among the candidates in a `Sequence` of the observation. An action is a candidate's index.

One network scores each candidate, from the features and that candidate's encoding side by side.
"""

from collections.abc import Callable, Mapping
from typing import Self, TypeAlias

from gymnasium import spaces
from pydantic import model_validator

from twinrl.core.encoders.attention import Attention
from twinrl.core.encoders.sets import EncodedItems, build_item_encoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import EncoderSpec, ObservationUse, resolve_encoder
from twinrl.core.graph.head import HeadContext, HeadInputs
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.options import Options
from twinrl.core.specs.places import at

ActionScores: TypeAlias = Callable[[Call, HeadInputs], tuple[Tensor, Tensor | None]]
"""Gives `K` scores for each of `A` actions, `[N, A * K]`, and booleans `[N, A]` if some actions may not exist."""
NO_OUTPUT_LAYER = (
    "output_layer: false takes the scores from the encoder, which does not score the candidates."
)


class Candidates(Options):
    """The candidates that one part of the action points at. Their key alone may stand for this."""

    candidates_key: Key
    """The `Sequence` in the observation that holds them."""
    candidate_encoder: EncoderSpec | None = None
    """Encodes one. The default has dense layers only before attention."""
    candidate_attention: Attention | None = None
    """Lets the encoded candidates attend to each other before they are scored."""

    @model_validator(mode="before")
    @classmethod
    def _key_alone(cls, data: object) -> object:
        return data if isinstance(data, Mapping | cls) else {"candidates_key": data}

    @classmethod
    def of(cls, head: Options) -> Self:
        """Return the candidates of a head whose whole action points at one. It has these options itself."""
        return cls(**{name: getattr(head, name) for name in cls.model_fields})

    def declare_use(self, space: Space, action: Space, use: ObservationUse) -> None:
        """Note in `use` that the head reads these candidates in `space`, for `action` to point at."""
        if not isinstance(action, spaces.Discrete):
            raise SpecError(
                "a head over candidates needs the action space Discrete(n), where n is the most candidates. In a "
                "Dict or Tuple, a policy's `candidates: {PART: KEY}` names the Discrete that points."
            )
        with at("candidates_key"):
            path, candidates = tree.find(space, self.candidates_key)
            if not isinstance(candidates, spaces.Sequence):
                raise SpecError(f"must name a Sequence, but that part is {candidates!s:.200}.")
            if path in use.candidates and use.max_lengths[path] != action.n:
                raise SpecError("the parts that point at one Sequence must have the same number of choices.")
        use.require(path, encoder_sees=False)
        use.candidates.add(path)
        use.max_lengths[path] = int(action.n)
        if self.candidate_encoder is not None:
            with at("candidate_encoder"):
                self.candidate_encoder.declare_use(candidates.feature_space, (*path, "values"), use)

    def resolve(self, space: Space) -> Self:
        """Return these options with the encoder filled in for observations of `space`."""
        _, candidates = tree.find(space, self.candidates_key)
        assert isinstance(candidates, spaces.Sequence)
        is_bare = self.candidate_attention is None
        with at("candidate_encoder"):
            encoder = resolve_encoder(self.candidate_encoder, candidates.feature_space, inner=is_bare)
        return self.replace(candidate_encoder=encoder)


class CandidateScorer:
    """The layers that encode and score every candidate.

    Args:
        scope: Their place.
        context: What the head is built for.
        candidates: Resolved.
        activation: That of the attention's MLP.
        build_mlp: Given the width of its input, declares the network that gives one candidate's `K` scores.

    Attributes:
        size: The width of a candidate's encoding.
    """

    def __init__(
        self,
        scope: Scope,
        context: HeadContext,
        candidates: Candidates,
        activation: str,
        build_mlp: Callable[[int], Forward],
    ) -> None:
        self._path, space = tree.find(context.observation_space, candidates.candidates_key)
        encoder, attention = candidates.candidate_encoder, candidates.candidate_attention
        assert encoder is not None and isinstance(space, tree.Padded)
        self._count = space.max_length
        self._feature_size = context.feature_size
        with at("candidate_encoder"):
            self._encode, self.size = build_item_encoder(scope.child("candidate_encoder"), encoder, space)
        self._attend = None
        if attention is not None:
            with at("candidate_attention"):
                place = scope.child("candidate_attention")
                self._attend = attention.build(place, self._count, self.size, activation)
        self._mlp = build_mlp(self._feature_size + self.size)

    def __call__(self, call: Call, inputs: HeadInputs) -> tuple[Tensor, EncodedItems]:
        """Return the `K` scores of each of the `A` candidates, `[N, A * K]`, and their encodings."""
        ops = call.ops
        encoded, exists = self._encode(call, tree.get(inputs.obs, self._path))
        if self._attend is not None:
            encoded = self._attend(call, encoded, exists)
        rows = ops.shape(encoded)[0]
        features = ops.broadcast_to(inputs.features[:, None], (rows, self._count, self._feature_size))
        pairs = ops.reshape(ops.concat([features, encoded]), (-1, self._feature_size + self.size))
        scores = self._mlp(call, pairs)
        return ops.reshape(scores, (-1, self._count * scores.shape[1])), EncodedItems(encoded, exists)
