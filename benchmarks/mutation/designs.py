"""Random networks, each described in plain values from which both a spec and a hand-written module follow."""

import math
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

import twinrl

FILL = -1e9
MAX_ITEMS = 4
ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "sigmoid")
NORMS = ("layer_norm", "rms_norm", "batch_norm")
MEMORY = "memory.layers.0"
ITEM_LAYER = "encoder.inputs.items.element.layers.0"


class FilledHead(twinrl.Head):
    """An actor-critic that masks by itself, as hand-written heads do: it adds -1e9 to an illegal logit."""

    outputs = ("dist_inputs", "value")

    def build(self, scope, context):
        policy = scope.child("policy").dense("output", context.feature_size, context.score_size)
        value = scope.child("value").dense("output", context.value_feature_size, 1)

        def forward(call, inputs):
            fill = FILL * (1 - call.ops.cast(inputs.obs["legal"]))
            return {
                "dist_inputs": policy(call, inputs.features) + fill,
                "value": value(call, inputs.value_features)[:, 0],
            }

        return forward


twinrl.register_head("filled", FilledHead)


@dataclass
class Design:
    """A network and its weights.

    Attributes:
        shape: That of the observation's part `x`: a vector, or an image.
        layers: The stack that reads `x`, as a spec lists it.
        pool: How the part `items` is pooled. None if there is no such part.
        memory: `lstm`, `gru` or None.
        head: `actor_critic`, `filled`, `q`, or `gaussian` for an actor-critic with `Box` actions.
        actions: The number of choices, or of means.
        routes: How many heads the part `task` chooses among. 0 if there is no such part.
        masked: Whether there is a part `legal`.
        weights: By canonical name.
        drops: What a fault leaves out: the mask `legal`, the mask of the `items`, or the `reset`.
    """

    shape: tuple[int, ...]
    layers: list[dict]
    pool: str | None
    memory: str | None
    memory_size: int
    head: str
    actions: int
    routes: int
    masked: bool
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    drops: str | None = None

    @property
    def scores_key(self):
        return "q_values" if self.head == "q" else "dist_inputs"

    def head_names(self):
        """Return the place of each head."""
        return [f"head.routes.{route}" for route in range(self.routes)] or ["head"]

    def output_layers(self, head):
        """Return the names of a head's last layers: that of the scores, and any of the value."""
        if self.head == "q":
            return [f"{head}.q.output"]
        return [f"{head}.policy.output", f"{head}.value.output"]

    def spaces(self):
        parts = {"x": spaces.Box(-3, 3, self.shape)}
        if self.pool:
            parts["items"] = spaces.Sequence(spaces.Box(-3, 3, (3,)))
        if self.masked:
            parts["legal"] = spaces.MultiBinary(self.actions)
        if self.routes:
            parts["task"] = spaces.Discrete(self.routes)
        if self.head == "gaussian":
            return spaces.Dict(parts), spaces.Box(-np.inf, np.inf, (self.actions,))
        return spaces.Dict(parts), spaces.Discrete(self.actions)

    def spec(self):
        inputs = {"x": {"type": "stack", "layers": self.layers}}
        if self.pool:
            element = {"type": "stack", "layers": [{"type": "dense", "units": 4}, "tanh"]}
            inputs["items"] = {"type": "set", "max_length": MAX_ITEMS, "pool": self.pool, "element": element}
        head = {"type": "actor_critic" if self.head == "gaussian" else self.head}
        if self.routes:
            head = {"type": "routed", "tag": {"key": "task"}, "routes": [head] * self.routes}
        return {
            "encoder": {"type": "multi_input", "inputs": inputs, "hidden": []},
            "memory": self.memory and {"type": self.memory, "size": self.memory_size},
            "head": head,
            "mask_key": "legal" if self.masked and self.head != "filled" else None,
        }

    def build(self, backend):
        """Return it as a twinrl model. That has every fault but those in `drops`."""
        model = twinrl.build(self.spec(), *self.spaces(), backend)
        if self.weights:
            twinrl.set_weights(model, self.weights)
        return model


def random_design(rng):
    head = str(rng.choice(["actor_critic", "filled", "q", "gaussian"]))
    is_image = rng.random() < 0.3
    design = Design(
        shape=(6, 6, 2) if is_image else (int(rng.integers(2, 9)),),
        layers=_random_layers(rng, is_image),
        pool=str(rng.choice(["mean", "sum", "max"])) if rng.random() < 0.25 else None,
        memory=str(rng.choice(["lstm", "gru"])) if rng.random() < 0.3 else None,
        memory_size=int(rng.integers(3, 9)),
        head=head,
        actions=int(rng.integers(2, 7)),
        routes=int(rng.integers(2, 5)) if rng.random() < 0.25 else 0,
        masked=head == "filled" or (head != "gaussian" and rng.random() < 0.4),
    )
    shapes = {name: x.shape for name, x in twinrl.get_weights(design.build("numpy")).items()}
    design.weights = {name: _random_weight(rng, name, shape) for name, shape in shapes.items()}
    _scale_outputs(rng, design)
    design.weights = {name: x.astype(np.float32) for name, x in design.weights.items()}
    return design


def _random_layers(rng, is_image):
    layers = []
    if is_image:
        convolution = {"type": "conv2d", "channels": 3, "stride": 2, "padding": [[0, 1], [0, 1]]}
        layers += [convolution, {"type": str(rng.choice(ACTIVATIONS))}, {"type": "flatten"}]
    for _ in range(rng.integers(1, 4)):
        layers.append({"type": "dense", "units": int(rng.choice([4, 8, 16, 32]))})
        if rng.random() < 0.4:
            layers.append({"type": str(rng.choice(NORMS)), "epsilon": 1e-5})
        layers.append({"type": str(rng.choice(ACTIVATIONS))})
    return layers


def _random_weight(rng, name, shape):
    if len(shape) > 1:
        return rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))
    if name.endswith((".scale", ".variance")):
        return rng.uniform(0.5, 1.5, shape)
    return 0.3 * rng.standard_normal(shape)


def _scale_outputs(rng, design):
    """Scale each output by 1e-6 to 1e6. In half of the designs each component has a factor of its own."""
    by_component = rng.random() < 0.5
    for layers in zip(*map(design.output_layers, design.head_names()), strict=True):
        size = design.weights[f"{layers[0]}.bias"].size
        factors = 10 ** rng.uniform(-6, 6, size if by_component else 1)
        for layer in layers:
            design.weights[f"{layer}.kernel"] *= factors
            design.weights[f"{layer}.bias"] *= factors


def random_observations(design, rng, batch_shape):
    """Return a padded batch. Nothing of twinrl's own sampling is used."""
    obs = {"x": rng.uniform(-3, 3, (*batch_shape, *design.shape))}
    if design.pool:
        obs["items"] = {
            "length": rng.integers(0, MAX_ITEMS + 1, batch_shape),
            "values": rng.uniform(-3, 3, (*batch_shape, MAX_ITEMS, 3)),
        }
    if design.masked:
        surely_legal = np.arange(design.actions) == rng.integers(design.actions, size=(*batch_shape, 1))
        obs["legal"] = surely_legal | (rng.random((*batch_shape, design.actions)) < 0.5)
    if design.routes:
        obs["task"] = rng.integers(design.routes, size=batch_shape)
    return obs
