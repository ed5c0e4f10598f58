"""The `policy` and `actor_critic` heads."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.distributions.autoregressive import Autoregressive
from twinrl.core.distributions.choice import DistributionSpec, choices, resolve_distribution
from twinrl.core.encoders.attention import Attention
from twinrl.core.errors import SpecError
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.distribution import Free
from twinrl.core.graph.encoder import EncoderSpec, ObservationUse
from twinrl.core.graph.factors import Block
from twinrl.core.graph.head import (
    HEADS,
    Head,
    HeadContext,
    HeadForward,
    HeadInputs,
    check_scores_from_encoder,
)
from twinrl.core.graph.initializers import HIDDEN, SMALL, UNIT, Init, Initializer
from twinrl.core.graph.reading import keep_or_fill
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.candidates import NO_OUTPUT_LAYER, Candidates, CandidateScorer
from twinrl.core.heads.free_parameters import build_free_parameters
from twinrl.core.ops import Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Key, Path, Space
from twinrl.core.specs.options import Positive, Sizes, as_shape, canonical_word, text_keys
from twinrl.core.specs.places import at

_HIDDEN_FOR_CANDIDATES = (64,)


@HEADS.register("policy")
class PolicyHead(Head):
    """Gives `dist_inputs`, the parameters of a distribution over the actions."""

    outputs: ClassVar[tuple[str, ...]] = ("dist_inputs",)

    hidden: Sizes = ()
    """With candidates, the default is one layer of 64."""
    activation: Activation = "tanh"
    layer_norm: bool = False
    norm_epsilon: Positive = 1e-5
    distribution: DistributionSpec | None = None
    box_distribution: DistributionSpec | None = None
    """For each `Box` that `distribution` leaves open, in place of the default Gaussian."""
    output_layer: bool = True
    """If false, the encoder's output serves as the parameters."""
    init: Init = HIDDEN
    output_init: Init = SMALL
    candidates_key: Key | None = None
    """If given, the `Sequence` in the observation whose items are the actions. Each gets one logit."""
    candidate_encoder: EncoderSpec | None = None
    candidate_attention: Attention | None = None
    candidates: Annotated[dict[str, Candidates], BeforeValidator(text_keys)] = Field(default_factory=dict)
    """For a `Dict` or `Tuple` of actions: by each part that points, its candidates."""

    @model_validator(mode="before")
    @classmethod
    def _hidden_layer_for_candidates(cls, data: object) -> object:
        """With no hidden layer the features would add the same to every logit, and so count for nothing."""
        if not isinstance(data, Mapping):
            return data
        written = {canonical_word(key): value for key, value in data.items()}
        has_candidates = written.get("candidates_key") is not None or written.get("candidates")
        if not has_candidates or "hidden" in written:
            return data
        return {**data, "hidden": _HIDDEN_FOR_CANDIDATES}

    def _pointers(self) -> dict[Key, Candidates]:
        """Return the candidates of each part of the action that points. `()` is the whole action."""
        pointers: dict[Key, Candidates] = {} if self.candidates_key is None else {(): Candidates.of(self)}
        pointers.update(self.candidates.items())
        return pointers

    def candidate_keys(self) -> dict[Key, Key]:
        return {part: candidates.candidates_key for part, candidates in self._pointers().items()}

    def declare_use(self, space: Space, actions: Layout, use: ObservationUse) -> None:
        if self.candidates_key is None:
            for name in ("candidate_encoder", "candidate_attention"):
                if getattr(self, name) is not None:
                    raise SpecError(
                        f"{name} needs a candidates_key beside it, which says where the candidates are."
                    )
        elif self.candidates:
            raise SpecError(
                "give candidates_key for a Discrete action, or candidates for a nested one; not both."
            )
        paths = set()
        for part, candidates in self._pointers().items():
            with at(*_place(part)):
                path, action = tree.find(actions.space, part)
                if path in paths:
                    raise SpecError("this part of the action is listed twice.")
                paths.add(path)
                candidates.declare_use(space, action, use)

    def resolve(self, space: Space, actions: Layout) -> Self:
        with at("distribution"):
            distribution = resolve_distribution(self.distribution, actions.space, self.box_distribution)
        resolved = self.replace(distribution=distribution, box_distribution=None)
        pointers = {}
        for part, candidates in self._pointers().items():
            with at(*_place(part)):
                pointers[part] = candidates.resolve(space)
        if () in pointers:
            return resolved.replace(candidate_encoder=pointers[()].candidate_encoder)
        return resolved.replace(candidates=pointers) if pointers else resolved

    def scores_from_encoder(self, actions: Layout) -> int | None:
        if self.output_layer or self.distribution is None:
            return None
        count = 0
        for _, space, choice in choices(self.distribution, actions.space):
            if choice.cls is Autoregressive:
                raise SpecError(
                    "head: autoregressive needs an output layer, so output_layer cannot be false."
                )
            for shape in choice.cls.parameters(space, choice.options).values():
                if not isinstance(shape, Free):
                    count += math.prod(as_shape(shape))
        return count

    def shared_options(self) -> dict[str, object]:
        return {"distribution": self.distribution, "candidates_key": self.candidate_keys()}

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        assert context.actions is not None
        factors = context.actions.factors
        if self._pointers() or any(block.kind == "context" for block in factors.blocks):
            return self._build_by_block(scope, context)
        scope = scope.child("policy")
        mlp = None
        if not self.output_layer:
            layer_options = {"hidden": self.hidden, "layer_norm": self.layer_norm}
            check_scores_from_encoder(context, context.score_size, layer_options)
        elif context.score_size:
            mlp = self._mlp(scope, context.feature_size, self.hidden, context.score_size, self.output_init)
        insert_free_parameters = build_free_parameters(scope, factors)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            computed = inputs.features if mlp is None else mlp(call, inputs.features)
            return {"dist_inputs": insert_free_parameters(call, computed)}

        return forward

    def _build_by_block(self, scope: Scope, context: HeadContext) -> HeadForward:
        """Build a policy in which some parameters come from the candidates, or are a context for later parts."""
        actions = context.actions
        assert actions is not None
        blocks = [block for block in actions.factors.blocks if block.is_computed]
        pointers = {}
        for part, candidates in self._pointers().items():
            path, _ = tree.find(context.action_space, part)
            with at(*_place(part)):
                place = scope.child("candidates", *path) if path else scope
                pointers[path] = self._build_pointer(place, context, path, candidates)
        scope = scope.child("policy")
        from_features = self._build_blocks(
            scope, context, [each for each in blocks if each.path not in pointers]
        )
        insert_free_parameters = build_free_parameters(scope, actions.factors)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            columns = {path: pointer(call, inputs) for path, pointer in pointers.items()}
            others = iter(from_features(call, inputs.features))
            computed = [
                columns[block.path][block.kind] if block.path in columns else next(others) for block in blocks
            ]
            outputs = {"dist_inputs": insert_free_parameters(call, ops.concat(computed))}
            if pointers:
                rows = ops.shape(inputs.features)[0]
                outputs["action_mask"] = ops.concat([
                    columns[path]["exists"] if path in columns else ~ops.zeros((rows, sum(counts)), "bool")
                    for path, counts in actions.mask.leaves.items()
                ])  # fmt: skip
            return outputs

        return forward

    def _build_blocks(self, scope: Scope, context: HeadContext, blocks: Sequence[Block]) -> Forward:
        """Return `forward(call, features)`, which gives a tensor for each of `blocks`."""
        if not blocks:
            return lambda call, features: []
        body, size = self._hidden(scope, context.feature_size, self.hidden)
        layers = [
            scope.child(*block.path).dense(
                block.name, size, block.size, UNIT if block.kind == "context" else self.output_init
            )
            for block in blocks
        ]

        def forward(call: Call, features: Tensor) -> list[Tensor]:
            hidden = body(call, features)
            return [layer(call, hidden) for layer in layers]

        return forward

    def _build_pointer(
        self, scope: Scope, context: HeadContext, path: Path, candidates: Candidates
    ) -> HeadForward:
        """Return a function that gives each kind of block of the part at `path`, and which candidates exist."""
        actions = context.actions
        assert actions is not None
        if not self.output_layer:
            raise SpecError(NO_OUTPUT_LAYER)
        blocks = [block for block in actions.factors.blocks if block.path == path]
        own = [block for block in blocks if block.kind in ("score", "weight")]
        if actions.mask.refusal or len(own) != 1 or not own[0].masked or not own[0].is_computed:
            raise SpecError(
                "distribution: candidates need one whose only parameter is a logit for each, and that takes "
                "masks, such as categorical."
            )

        def build_mlp(inputs: int) -> Forward:
            return self._mlp(scope.child("policy"), inputs, self.hidden, 1, self.output_init)

        score = CandidateScorer(scope, context, candidates, self.activation, build_mlp)
        count = own[0].size
        width = sum(block.size for block in blocks if block.kind == "candidates")
        project = scope.dense("projection", score.size, width // count, UNIT) if width else None

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            ops = call.ops
            logits, (encoded, exists) = score(call, inputs)
            given = {"score": logits, "exists": exists}
            if project is not None:
                projected = keep_or_fill(ops, project(call, encoded), exists, 0.0)
                given["candidates"] = ops.reshape(projected, (-1, width))
            return given

        return forward

    def _hidden(self, scope: Scope, inputs: int, sizes: Sizes) -> tuple[Forward, int]:
        return scope.hidden(
            inputs, sizes, self.activation, self.init, self.layer_norm, norm_epsilon=self.norm_epsilon
        )

    def _mlp(
        self, scope: Scope, inputs: int, hidden: Sizes, outputs: int, output_init: Initializer
    ) -> Forward:
        body, size = self._hidden(scope, inputs, hidden)
        output = scope.dense("output", size, outputs, output_init)
        return lambda call, x: output(call, body(call, x))


def _place(part: Key) -> tuple[str, ...]:
    """Return where in a head the options are for the candidates of this part of the action."""
    return () if part == () else ("candidates", str(part))


@HEADS.register("actor_critic")
class ActorCriticHead(PolicyHead):
    """Gives a policy's `dist_inputs` and the state's `value`. Each has its own `hidden` layers."""

    outputs = ("dist_inputs", "value")

    value_hidden: Sizes | None = None
    """Left out, it is `hidden`."""
    value_init: Init = UNIT

    def build(self, scope: Scope, context: HeadContext) -> HeadForward:
        policy = super().build(scope, context)
        hidden = self.hidden if self.value_hidden is None else self.value_hidden
        value_mlp = self._mlp(scope.child("value"), context.value_feature_size, hidden, 1, self.value_init)

        def forward(call: Call, inputs: HeadInputs) -> dict[str, Tensor]:
            outputs = policy(call, inputs)
            if call.with_value:
                outputs["value"] = call.ops.reshape(value_mlp(call, inputs.value_features), (-1,))
            return outputs

        return forward
