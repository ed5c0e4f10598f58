"""Heads that choose among the candidates in a `Sequence` of the observation. An action is a candidate's index.

One network scores each candidate, from the features and that candidate's encoding side by side.
"""

from collections.abc import Callable
from typing import TypeAlias

from gymnasium import spaces

from twinrl.core.encoders.sets import build_item_encoder
from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import Encoder, ObservationUse, resolve_encoder
from twinrl.core.graph.head import HeadContext, HeadInputs
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Space
from twinrl.core.specs.places import at

ActionScores: TypeAlias = Callable[[Call, HeadInputs], tuple[Tensor, Tensor | None]]
"""Gives `K` scores for each of `A` actions, `[N, A * K]`, and booleans `[N, A]` if some actions may not exist."""
NO_OUTPUT_LAYER = "output_layer: false takes the scores from the encoder, which does not see the candidates."


def declare_candidates(
    key: Key, encoder: Encoder | None, space: Space, actions: Layout, use: ObservationUse
) -> None:
    """Note in `use` that the head, and not the model's encoder, reads the candidates at `key` in `space`."""
    if not isinstance(actions.space, spaces.Discrete):
        raise SpecError(
            "a head over candidates needs the action space Discrete(n), where n is the most candidates."
        )
    with at("candidates_key"):
        path, candidates = tree.find(space, key)
        if not isinstance(candidates, spaces.Sequence):
            raise SpecError(f"must name a Sequence, but that part is {candidates!s:.200}.")
    use.require(path, encoder_sees=False)
    use.max_lengths[path] = int(actions.space.n)
    if encoder is not None:
        with at("candidate_encoder"):
            encoder.declare_use(candidates.feature_space, (*path, "values"), use)


def resolve_candidate_encoder(key: Key, encoder: Encoder | None, space: Space) -> Encoder:
    """Return the encoder of one of the candidates at `key` in `space`. The default has no dense layers."""
    _, candidates = tree.find(space, key)
    assert isinstance(candidates, spaces.Sequence)
    with at("candidate_encoder"):
        return resolve_encoder(encoder, candidates.feature_space, inner=True)


def build_candidate_scores(
    scope: Scope, context: HeadContext, key: Key, encoder: Encoder | None, build_mlp: Callable[[int], Forward]
) -> ActionScores:
    """Declare the layers that score every candidate.

    Args:
        scope: The head's place.
        context: What the head is built for.
        key: Where the candidates are in the observation.
        encoder: The resolved encoder of one candidate.
        build_mlp: Given the width of its input, declares the network that gives one candidate's `K` scores.
    """
    path, space = tree.find(context.observation_space, key)
    assert encoder is not None and isinstance(space, tree.Padded)
    with at("candidate_encoder"):
        encode_candidates, candidate_size = build_item_encoder(
            scope.child("candidate_encoder"), encoder, space
        )
    count = space.max_length
    feature_size = context.feature_size
    pair_size = feature_size + candidate_size
    mlp = build_mlp(pair_size)

    def forward(call: Call, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
        ops = call.ops
        candidates, exists = encode_candidates(call, tree.get(inputs.obs, path))
        rows = ops.shape(candidates)[0]
        features = ops.broadcast_to(inputs.features[:, None], (rows, count, feature_size))
        scores = mlp(call, ops.reshape(ops.concat([features, candidates]), (-1, pair_size)))
        return ops.reshape(scores, (-1, count * scores.shape[1])), exists

    return forward
