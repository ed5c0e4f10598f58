"""Infer a whole spec, with its weights, from the graphs of a network and its value."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.encoders.stacks import Stack
from twinrl.core.errors import UnsupportedError
from twinrl.core.foreign.graph import Node, in_order
from twinrl.core.foreign.simplifying import unmoved
from twinrl.core.layers.basic import Activate, Dense, Embedding
from twinrl.core.layers.pointwise import Rescale
from twinrl.core.layers.shapes import Reshape
from twinrl.core.ops import Array
from twinrl.core.spaces.images import ChannelsAt
from twinrl.core.spaces.layout import Layout
from twinrl.interop.native.activations import name_activations, shortest
from twinrl.interop.native.chains import GIVE_A_SPEC, ChainReader
from twinrl.interop.native.steps import Step, named_weights, tidy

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


def infer(scores: Node, value: Node | None, observations: Layout, actions: Layout, head: str) -> Inferred:
    """Return the model that computes `scores`, and `value` if that is given.

    Args:
        scores: The logits, means or Q-values.
        value: The state's value.
        observations: What the graphs' inputs are.
        actions: What the scores are for.
        head: `policy` or `q`.
    """
    notes = []
    rows = scores.shape[0]
    last, index = unmoved(scores)
    if last.kind in ("softmax", "log_softmax") and head == "policy" and index.shape == last.shape:
        notes.append(_NO_SOFTMAX.format(last.kind))
        scores = last.inputs[0]
    if head == "q" and (streams := _dueling_streams(scores)):
        scores, value = streams
    outputs = [scores] if value is None else [scores, value]
    name_activations(outputs)
    channels, chains = _read_chains(outputs, observations, rows)
    if head == "policy" and (logits := _before_a_sigmoid(chains[0], actions)) is not None:
        notes.append(_NO_SOFTMAX.format("sigmoid"))
        chains[0] = logits
    if any(_repeats_a_layer(chain) for chain in chains):
        notes.append(_REPEATED)
    writer = _Writer(observations, channels, head)
    if value is None:
        writer.write_alone(chains[0])
    else:
        writer.write_with_value(*chains)
    return Inferred(writer.spec, writer.weights, notes + writer.notes)


def _before_a_sigmoid(steps: Sequence[Step], actions: Layout) -> list[Step] | None:
    """Return the steps to the logits, if `steps` end in the probabilities of binary actions."""
    is_binary = [field.binary for field in actions.fields]
    if not (any(is_binary) and steps and getattr(steps[-1].layer, "activation", None) == "sigmoid"):
        return None
    if not all(is_binary):
        raise UnsupportedError(
            "the network ends in a sigmoid, and only some of the actions are binary. Let it give logits for those."
        )
    *body, last = steps
    if isinstance(last.layer, Activate):
        return body
    return [*body, dataclasses.replace(last, layer=last.layer.replace(activation="linear"))]


def _repeats_a_layer(steps: Sequence[Step]) -> bool:
    kernels = [(step.owner, step.weights["kernel"].tobytes()) for step in steps if "kernel" in step.weights]
    return len(set(kernels)) < len(kernels)


def _dueling_streams(q_values: Node) -> tuple[Node, Node] | None:
    """Return the advantages and the value, if `q_values` is `value + advantages - mean(advantages)`."""
    nodes = in_order([q_values], leaves=["dense"])
    layers = sorted((node for node in nodes if node.kind == "dense"), key=lambda node: -node.shape[-1])
    is_linear = all(
        node.kind in ("dense", "move", "mean") or node.settings.get("function") in ("add", "sub", "neg")
        for node in nodes
    )
    if not is_linear or [node.shape for node in layers] != [q_values.shape, (q_values.shape[0], 1)]:
        return None
    advantages, value = layers
    centred = advantages.value - advantages.value.mean(axis=1, keepdims=True)
    scale = np.abs(advantages.value).max() + np.abs(value.value).max()
    is_dueling = np.allclose(q_values.value, value.value + centred, rtol=0, atol=1e-6 * scale)
    return (advantages, value) if is_dueling else None


def _read_chains(
    outputs: Sequence[Node], observations: Layout, rows: int
) -> tuple[ChannelsAt | None, list[list[Step]]]:
    """Return the stack's `channels` with which the fewest reshapes are needed, and the steps to each output."""
    fields = observations.fields
    may_be_image = len(fields) == 1 and not fields[0].discrete and 2 <= len(fields[0].shape) <= 4
    options: list[ChannelsAt | None] = [None, "last", "first"] if may_be_image else [None]
    found = []
    refusals = []
    for channels in options:
        reader = ChainReader(observations, rows, channels)
        try:
            chains = [tidy(reader.read(output)) for output in outputs]
        except UnsupportedError as refusal:
            refusals.append(refusal)
            continue
        layers = [step.layer for chain in chains for step in chain]
        if layers and isinstance(layers[0], Embedding):
            return "last" if may_be_image else None, chains
        # Left out, `channels` would be guessed for a stack that needs an image.
        if channels is not None or not may_be_image or not any(layer.needs_image() for layer in layers):
            found.append((sum(isinstance(layer, Reshape) for layer in layers), channels, chains))
    if not found:
        raise refusals[-1]
    _, channels, chains = min(found, key=lambda each: each[0])
    return channels, chains


class _Writer:
    """Divides chains of steps between a spec's encoders and its head."""

    def __init__(self, observations: Layout, channels: ChannelsAt | None, head: str) -> None:
        self._fields = observations.fields
        self._channels = channels
        self._head = head
        self.spec: dict[str, Any] = {}
        self.weights: dict[str, Array] = {}
        self.notes: list[str] = []

    def write_alone(self, steps: list[Step]) -> None:
        self.spec["head"] = {"type": self._head}
        self.spec["encoder"] = self._encoder(self._output_layer(steps, self._head), "encoder")

    def write_with_value(self, steps: list[Step], value_steps: list[Step]) -> None:
        is_q = self._head == "q"
        self.spec["head"] = {"type": "q", "dueling": True} if is_q else {"type": "actor_critic"}
        if not (value_steps and value_steps[-1].is_dense("linear")):
            value_steps = [
                *value_steps,
                Step(Dense(units=1), {"kernel": np.ones((1, 1)), "bias": np.zeros(1)}),
            ]
            self.notes.append("The value does not end in a dense layer, so it got one that changes nothing.")
        body = self._output_layer(steps, self._head)
        value_body = self._output_layer(value_steps, "value")

        shared = 0
        while shared < min(len(body), len(value_body)) and body[shared].is_same(value_body[shared]):
            shared += 1
        own, value_own = body[shared:], value_body[shared:]
        shares_weights = bool(named_weights(body[:shared], ""))
        has_output_layer = self.spec["head"].get("output_layer", True)
        if has_output_layer and (shares_weights or not own + value_own) and self._hidden(own, value_own):
            self.spec["encoder"] = self._encoder(body[:shared], "encoder")
            return
        if shares_weights:
            self.notes.append(_UNTIED)
        self.spec["encoder"] = encoder = self._encoder(body, "encoder")
        value_encoder = self._encoder(value_body, "value_tower.encoder")
        self.spec["value_tower"] = "separate" if value_encoder == encoder else {"encoder": value_encoder}

    def _output_layer(self, steps: list[Step], stream: str) -> list[Step]:
        """Make the last step the output layer of a `stream` of the head, if it can be, and return the others."""
        if not (steps and steps[-1].is_dense("linear")):
            self.spec["head"]["output_layer"] = False
            return steps
        self._add_dense(steps[-1], f"head.{stream}.output")
        return steps[:-1]

    def _add_dense(self, step: Step, name: str) -> None:
        kernel = step.weights["kernel"]
        self.weights[f"{name}.kernel"] = kernel
        self.weights[f"{name}.bias"] = step.weights.get("bias", np.zeros(kernel.shape[-1]))

    def _hidden(self, own: list[Step], value_own: list[Step]) -> bool:
        """Make each stream's own steps the head's `hidden` layers, and return whether they fit those."""
        layers = [step.layer for step in own + value_own]
        dense_layers = [layer for layer in layers if isinstance(layer, Dense) and layer.bias]
        activations = {layer.activation for layer in dense_layers}
        if len(dense_layers) < len(layers) or len(activations) > 1:
            return False
        sizes = [layer.units for layer in dense_layers]
        hidden, value_hidden = sizes[: len(own)], sizes[len(own) :]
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

    def _encoder(self, steps: list[Step], name: str) -> Stack:
        scale_images = not any(field.scaled for field in self._fields)
        if len(self._fields) == 1 and self._fields[0].scaled and steps:
            field = self._fields[0]
            if field.compact_low == 0 and isinstance(field.compact_high, int) and field.compact_high > 0:
                scale_images = steps[0].layer == Rescale(factor=shortest(1 / field.compact_high))
                steps = steps[1:] if scale_images else steps
        if any(isinstance(step.layer, Embedding) for step in steps[1:]):
            raise UnsupportedError(f"an embedding is not the network's first layer. {GIVE_A_SPEC}")
        self.weights |= named_weights(steps, f"{name}.layers")
        return Stack(
            layers=tuple(step.layer for step in steps), channels=self._channels, scale_images=scale_images
        )
