"""Infer a whole spec, with its weights, from the graphs of a network and its value."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import UnsupportedError
from twinrl.core.foreign.graph import MOVES, Node, in_order
from twinrl.core.foreign.moves import moves_before, origin
from twinrl.core.graph.encoder import Encoder
from twinrl.core.layers.basic import Activate, Dense
from twinrl.core.layers.shapes import Reshape, Transpose
from twinrl.core.ops import Array
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.images import ChannelsAt
from twinrl.core.spaces.layout import Layout
from twinrl.interop.native.activations import name_activations
from twinrl.interop.native.encoders import write_encoder
from twinrl.interop.native.steps import Step, steps_to, tidy
from twinrl.interop.native.translating import refuse_unknown, translate

_UNTIED = (
    "The value has its own copy of the layers that it shared, since the rest does not fit a head's `hidden`. "
    "Training will move the copies apart."
)
_REPEATED = "A layer that runs twice has a copy for each use. Training will move the copies apart."
_NO_SOFTMAX = (
    "The network's last {} is left out: the model gives logits, and its distribution the probabilities."
)


class Inferred(NamedTuple):
    """A spec, the weights that the source gives it by canonical name, and notes for the user."""

    spec: dict[str, Any]
    weights: dict[str, Array]
    notes: list[str]


def infer(
    scores: Node, value: Node | None, observations: Layout, actions: Layout, head: str | None
) -> Inferred:
    """Return the model that computes `scores`, and `value` if that is given.

    Args:
        scores: The logits, means or Q-values; with no head, the features.
        value: The state's value.
        observations: What the graphs' inputs are.
        actions: What the scores are for.
        head: `policy`, `q` or None.
    """
    refuse_unknown([scores] if value is None else [scores, value])
    notes = []
    last = origin(scores)
    keeps_order = last.shape == scores.shape and all(move.kind == "reshape" for move in moves_before(scores))
    if last.kind in ("softmax", "log_softmax") and head == "policy" and keeps_order:
        notes.append(_NO_SOFTMAX.format(last.kind))
        scores = last.inputs[0]
    if head == "q" and (streams := _dueling_streams(scores)):
        scores, value = streams
    outputs = [scores] if value is None else [scores, value]
    name_activations(outputs)
    channels, steps = _translate(outputs, observations.fields)
    if head == "policy" and (logits := _before_a_sigmoid(steps[0], actions)) is not None:
        notes.append(_NO_SOFTMAX.format("sigmoid"))
        steps[0] = logits
    if any(map(_repeats_a_layer, steps)):
        notes.append(_REPEATED)
    writer = _Writer(observations.fields, channels, head)
    if value is None:
        writer.write_alone(steps[0])
    else:
        writer.write_with_value(*steps)
    return Inferred(writer.spec, writer.weights, notes + writer.notes)


def _before_a_sigmoid(last: Step, actions: Layout) -> Step | None:
    """Return the step that gives the logits, if `last` gives the probabilities of binary actions."""
    is_binary = [field.binary for field in actions.fields]
    if not (any(is_binary) and last.layer and getattr(last.layer, "activation", None) == "sigmoid"):
        return None
    if not all(is_binary):
        raise UnsupportedError(
            "the network ends in a sigmoid, and only some of the actions are binary. Let it give logits for those."
        )
    if isinstance(last.layer, Activate):
        return last.sources[0]
    return dataclasses.replace(last, layer=last.layer.replace(activation="linear"))


def _repeats_a_layer(output: Step) -> bool:
    """Return whether two steps have the same weights, from one layer of the source."""
    uses = [
        (step.place.owner, hash(np.sort(x, None).tobytes()))
        for step in steps_to([output])
        for key, x in step.weights.items()
        if step.place.owner is not None and key.endswith(("kernel", "table", "value"))
    ]
    return len(set(uses)) < len(uses)


def _dueling_streams(q_values: Node) -> tuple[Node, Node] | None:
    """Return the advantages and the value, if `q_values` is `value + advantages - mean(advantages)`."""
    nodes = in_order([q_values], leaves=["dense"])
    layers = sorted((node for node in nodes if node.kind == "dense"), key=lambda node: -node.shape[-1])
    is_linear = all(
        node.kind in ("dense", "mean", *MOVES) or node.settings.get("function") in ("add", "sub", "neg")
        for node in nodes
    )
    if not is_linear or [node.shape for node in layers] != [q_values.shape, (q_values.shape[0], 1)]:
        return None
    advantages, value = layers
    centred = advantages.value - advantages.value.mean(axis=1, keepdims=True)
    scale = np.abs(advantages.value).max() + np.abs(value.value).max()
    is_dueling = np.allclose(q_values.value, value.value + centred, rtol=0, atol=1e-6 * scale)
    return (advantages, value) if is_dueling else None


def _translate(outputs: Sequence[Node], fields: Sequence[Field]) -> tuple[dict[str, ChannelsAt], list[Step]]:
    """Return the encoder's `channels` with which the fewest layers only move values, and the steps of `outputs`."""

    def moves_in(steps: Sequence[Step]) -> int:
        return sum(isinstance(step.layer, Reshape | Transpose) for step in steps_to(steps))

    channels: dict[str, ChannelsAt] = {}
    best = translate(outputs, fields, channels)
    places: tuple[ChannelsAt, ...] = ("last", "first")
    for field in fields:
        for place in places if 2 <= len(field.shape) <= 4 and not field.discrete and moves_in(best) else ():
            tried = channels | {field.name: place}
            steps = translate(outputs, fields, tried)
            if moves_in(steps) < moves_in(best):
                channels, best = tried, steps
    return channels, tidy(best)


class _Writer:
    """Divides steps between a spec's encoders and its head."""

    def __init__(self, fields: Sequence[Field], channels: Mapping[str, ChannelsAt], head: str | None) -> None:
        self._fields = fields
        self._channels = channels
        self._head = head
        self.spec: dict[str, Any] = {}
        self.weights: dict[str, Array] = {}
        self.notes: list[str] = []

    def write_alone(self, output: Step) -> None:
        self.spec["head"] = self._head and {"type": self._head}
        body = output if self._head is None else self._output_layer(output, self._head)
        self.spec["encoder"] = self._encoder(body, "encoder")

    def write_with_value(self, scores: Step, value: Step) -> None:
        assert self._head is not None
        self.spec["head"] = {"type": "q", "dueling": True} if self._head == "q" else {"type": "actor_critic"}
        if not value.is_dense("linear"):
            value = Step(Dense(units=1), (value,), (1,), {"kernel": np.ones((1, 1))})
            self.notes.append("The value does not end in a dense layer, so it got one that changes nothing.")
        body = self._output_layer(scores, self._head)
        value_body = self._output_layer(value, "value")

        shared = set(steps_to([body])) & set(steps_to([value_body]))
        shares_weights = any(step.weights for step in shared)
        trunk, own = _dense_layers_after(shared, body)
        value_trunk, value_own = _dense_layers_after(shared, value_body)
        fits_a_head = trunk is value_trunk and self.spec["head"].get("output_layer", True)
        if fits_a_head and (shares_weights or not own + value_own) and self._hidden(own, value_own):
            self.spec["encoder"] = self._encoder(trunk, "encoder")
            return
        if shares_weights:
            self.notes.append(_UNTIED)
        self.spec["encoder"] = encoder = self._encoder(body, "encoder")
        value_encoder = self._encoder(value_body, "value_tower.encoder")
        self.spec["value_tower"] = "separate" if value_encoder == encoder else {"encoder": value_encoder}

    def _output_layer(self, last: Step, stream: str) -> Step:
        """Make `last` the output layer of a `stream` of the head, if it can be, and return the last of the others."""
        if not last.is_dense("linear"):
            self.spec["head"]["output_layer"] = False
            return last
        self._add_dense(last, f"head.{stream}.output")
        return last.sources[0]

    def _add_dense(self, step: Step, name: str) -> None:
        kernel = step.weights["kernel"]
        self.weights[f"{name}.kernel"] = kernel
        self.weights[f"{name}.bias"] = step.weights.get("bias", np.zeros(kernel.shape[-1]))

    def _hidden(self, own: list[Step], value_own: list[Step]) -> bool:
        """Make each stream's own dense layers the head's `hidden` ones, and return whether they fit those."""
        activations = {step.layer.activation for step in own + value_own if isinstance(step.layer, Dense)}
        if len(activations) > 1:
            return False
        hidden, value_hidden = ([step.shape[0] for step in steps] for steps in (own, value_own))
        if hidden != value_hidden:
            if self._head == "q":
                return False
            self.spec["head"]["value_hidden"] = value_hidden
        if activations:
            self.spec["head"] |= {"hidden": hidden, "activation": activations.pop()}
        for stream, steps in ((self._head, own), ("value", value_own)):
            for index, step in enumerate(steps):
                self._add_dense(step, f"head.{stream}.hidden.{index}")
        return True

    def _encoder(self, output: Step, name: str) -> Encoder:
        encoder, weights = write_encoder(output, self._fields, self._channels)
        self.weights |= {f"{name}.{key}": x for key, x in weights.items()}
        return encoder


def _dense_layers_after(shared: set[Step], last: Step) -> tuple[Step, list[Step]]:
    """Return the step before the plain dense layers that end in `last` and are not `shared`, and those layers."""
    layers: list[Step] = []
    while last not in shared and last.is_dense() and "bias" in last.weights:
        layers.insert(0, last)
        last = last.sources[0]
    return last, layers
