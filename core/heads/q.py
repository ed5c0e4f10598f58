"""Q heads: plain and parametric, with dueling, atoms, noisy layers and layer norm in any combination."""

import math
from typing import Annotated, Any, Self

from gymnasium import spaces
from pydantic import Field, model_validator

from twinrl.core.encoders.sets import build_elements, mean_of_present
from twinrl.core.errors import SpecError
from twinrl.core.graph import primitives
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.call import Call, Forward
from twinrl.core.graph.encoder import EncoderSpec, Survey, resolve_encoder
from twinrl.core.graph.head import HEADS, Head, Score, Site, Trunk, check_direct_scores
from twinrl.core.graph.initializers import FAN_IN, Init, Initializer
from twinrl.core.graph.preprocessor import Key
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.actions import Actions, QActions, atom_values
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import NonNegative, Number, Size, Sizes
from twinrl.core.specs.places import at


def noisy_dense(scope: Scope, inputs: int, outputs: int, init: Initializer, sigma0: float) -> Forward:
    """Factorised Gaussian noise (Fortunato et al., 2018), one draw for the batch. Evaluation uses the means."""
    bound = Initializer(type="uniform", gain=1 / math.sqrt(inputs))
    mean = scope.add(primitives.Dense(inputs, outputs, init, bound), (outputs,))
    kernel_sigma = scope.weight("kernel_sigma", (inputs, outputs), sigma0 / math.sqrt(inputs))
    bias_sigma = scope.weight("bias_sigma", (outputs,), sigma0 / math.sqrt(inputs))
    noise = scope.noise("factors", "normal", (inputs + outputs,), per_row=False)

    def forward(call: Call, x: Tensor) -> Tensor:
        ops, y = call.ops, mean(call, x)
        if not (call.trains(mean.path) or call.exploring):
            return y
        draw = noise(call, x)
        root = ops.sqrt(ops.abs(draw))
        before, after = ops.split(ops.where(draw < 0, -root, root), [inputs, outputs])
        return y + ops.linear(x * before, kernel_sigma(call), bias_sigma(call)) * after

    return forward


def expectation(ops: Ops, logits: Tensor, support: Array | None) -> Tensor:
    """The value `[...]` that `logits [..., atoms]` stand for; with one atom, the logit itself."""
    return logits[..., 0] if support is None else ops.sum(ops.softmax(logits) * ops.asarray(support), -1)


@HEADS.register("q")
class QHead(Head):
    """With `dueling` (Wang et al., 2016), the advantages and the value each get their own `hidden` layers."""

    hidden: Sizes = ()
    activation: Activation = "relu"
    dueling: bool = False
    num_atoms: Annotated[Size, Field(le=100_000)] = 1
    v_min: Number = -10.0
    v_max: Number = 10.0
    noisy: bool = False
    sigma0: NonNegative = 0.5
    layer_norm: bool = False
    """Between each hidden layer and its activation; with no hidden layers, on the head's input."""
    output_layer: bool = True
    init: Init = FAN_IN

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.v_min < self.v_max:
            raise ValueError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        return self

    def has_value(self) -> bool:
        return self.dueling

    def has_noisy_layers(self) -> bool:
        return self.noisy

    def direct_scores(self, actions: Layout) -> int | None:
        return None if self.output_layer else math.prod(actions.fields[0].counts) * self.num_atoms

    def shared(self) -> dict[str, Any]:
        bounds = {"v_min": self.v_min, "v_max": self.v_max} if self.num_atoms > 1 else {}
        return {"num_atoms": self.num_atoms, **bounds}

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        return QActions(scope, actions, atom_values(self.num_atoms, self.v_min, self.v_max))

    def stream(self, scope: Scope, inputs: int, outputs: int) -> Forward:
        def dense(scope: Scope, name: str, inputs: int, outputs: int, init: Initializer) -> Forward:
            if self.noisy:
                return noisy_dense(scope.child(name), inputs, outputs, init, self.sigma0)
            return scope.dense(name, inputs, outputs, init)

        body, size = scope.hidden(inputs, self.hidden, self.activation, self.init, self.layer_norm, dense)
        if self.layer_norm and not self.hidden:
            body = scope.child("norm").add(primitives.LayerNorm(size), (size,))
        output = dense(scope, "output", size, outputs, self.init)
        return lambda call, x: output(call, body(call, x))

    def scorer(self, scope: Scope, site: Site, count: int) -> Forward:
        """`(call, trunk)` to logits `[N, count * atoms]`, and bools `[N, count]` if some actions do not exist."""
        if not self.output_layer:
            extras = {name: getattr(self, name) for name in ("hidden", "dueling", "noisy", "layer_norm")}
            check_direct_scores(site, count * self.num_atoms, extras)
            return lambda call, trunk: (trunk.features, None)
        stream = self.stream(scope.child("q"), site.features, count * self.num_atoms)
        return lambda call, trunk: (stream(call, trunk.features), None)

    def build(self, scope: Scope, site: Site) -> Score:
        assert isinstance(site.actions, QActions)
        count, atoms, support = site.actions.count, self.num_atoms, site.actions.support
        score = self.scorer(scope, site, count)
        value = self.stream(scope.child("value"), site.features, atoms) if self.dueling else None

        def forward(call: Call, trunk: Trunk) -> dict[str, Tensor]:
            ops, (logits, present) = call.ops, score(call, trunk)
            outputs = {} if present is None else {"action_mask": present}
            if value is None and support is None:
                return {"q_values": logits, **outputs}
            logits = ops.reshape(logits, (-1, count, atoms))
            if value is not None:
                base = value(call, trunk.value_features)
                centre = ops.mean(logits, 1) if present is None else mean_of_present(call, (logits, present))
                logits = logits + (base - centre)[:, None]
                outputs["value"] = expectation(ops, base, support)
            if support is not None:
                outputs["atom_logits"] = logits
            return {"q_values": expectation(ops, logits, support), **outputs}

        return forward


@HEADS.register("parametric_q")
class ParametricQHead(QHead):
    """Scores each candidate from the features and its own encoding, side by side. An action is its index."""

    hidden: Sizes = (64,)
    candidates_key: Key
    candidate_encoder: EncoderSpec | None = None

    def survey(self, space: Space, actions: Layout, found: Survey) -> dict[Path, bool]:
        if not isinstance(actions.space, spaces.Discrete):
            raise SpecError(
                "parametric_q needs the action space Discrete(n), where n is the most candidates."
            )
        with at("candidates_key"):
            path, candidates = tree.find(space, self.candidates_key)
            if not isinstance(candidates, spaces.Sequence):
                raise SpecError(f"must name a Sequence, but that part is {candidates!s:.200}.")
        found.lengths[path] = int(actions.space.n)
        if self.candidate_encoder is not None:
            with at("candidate_encoder"):
                self.candidate_encoder.survey(candidates.feature_space, (*path, "values"), found)
        return {path: False}

    def resolve(self, space: Space, actions: Layout) -> Self:
        candidates: Any = tree.find(space, self.candidates_key)[1]
        with at("candidate_encoder"):
            encoder = resolve_encoder(self.candidate_encoder, candidates.feature_space, inner=True)
        return self.replace(candidate_encoder=encoder)

    def shared(self) -> dict[str, Any]:
        return {**super().shared(), "candidates_key": self.candidates_key}

    def scorer(self, scope: Scope, site: Site, count: int) -> Forward:
        if not self.output_layer:
            raise SpecError(
                "output_layer: false takes the scores from the encoder, which does not see the candidates."
            )
        path, space = tree.find(site.space, self.candidates_key)
        assert self.candidate_encoder is not None and isinstance(space, tree.Padded)
        with at("candidate_encoder"):
            elements, size = build_elements(scope.child("candidate_encoder"), self.candidate_encoder, space)
        stream = self.stream(scope.child("q"), site.features + size, self.num_atoms)
        features, atoms = site.features, self.num_atoms

        def forward(call: Call, trunk: Trunk) -> tuple[Tensor, Tensor]:
            ops, (items, present) = call.ops, elements(call, tree.get(trunk.obs, path))
            context = ops.broadcast_to(trunk.features[:, None], (ops.shape(items)[0], count, features))
            pairs = ops.reshape(ops.concat([context, items]), (-1, features + size))
            return ops.reshape(stream(call, pairs), (-1, count * atoms)), present

        return forward
