"""A model that twinrl built, in the form in which it is compared with a user's own network."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl import backends
from twinrl.core.errors import UnsupportedError
from twinrl.core.execution.runtime import BuiltModel, Runtime
from twinrl.core.foreign.graph import Node, Place
from twinrl.core.foreign.network import Batch
from twinrl.core.graph import primitives
from twinrl.core.graph.primitives import Layers, Primitive
from twinrl.core.layers.images import AvgPool, Conv, MaxPool, margins
from twinrl.core.layers.series import Conv1d
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops, Shape, Tensor, same_padding
from twinrl.models import convert

ACTION = "action"
PROBABILITIES = "probabilities"
LOG_PROBABILITIES = "log-probabilities"


def derived_outputs(plan: Plan, ops: Ops, layers: Layers, scores: Tensor) -> dict[str, Tensor]:
    """Return what a network may give in place of the head's `scores [..., size]`, by what a report calls it."""
    head = plan.acting_head()
    factors = head.factors
    derived: dict[str, Tensor] = {}
    parameters = [(name, name in factor.free) for factor in factors.factors for name in factor.shapes]
    columns = ops.split(scores, factors.sizes)
    computed = [x for x, (_, is_free) in zip(columns, parameters, strict=True) if not is_free]
    if len(factors.factors) == 1 and len(parameters) > 1:
        derived |= {name: x for x, (name, _) in zip(columns, parameters, strict=True)}
    elif 0 < len(computed) < len(columns):
        derived["logits and means"] = ops.concat(computed)
    if isinstance(plan.action_space, spaces.Discrete):
        derived[PROBABILITIES] = ops.softmax(scores)
        derived[LOG_PROBABILITIES] = ops.log_softmax(scores)
    elif isinstance(plan.action_space, spaces.Box):
        with contextlib.suppress(UnsupportedError):
            derived[ACTION] = plan.distribution(ops, layers, {head.scores_key: scores}).mode()
    return derived


class _Watched:
    """A model's layers, which keep what each primitive was last given."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self.inputs: dict[str, Tensor] = {}

    def apply(self, primitive: Primitive, *inputs: Tensor) -> Tensor:
        self.inputs[primitive.name] = inputs[0]
        return self._layers.apply(primitive, *inputs)

    def read(self, primitive: Primitive, key: str) -> Tensor:
        return self._layers.read(primitive, key)

    def assign(self, primitive: Primitive, key: str, value: Tensor) -> None:
        self._layers.assign(primitive, key, value)

    def is_in_eval_mode(self, path: tuple[str, ...]) -> bool:
        return self._layers.is_in_eval_mode(path)


class BuiltNetwork:
    """Runs a built model as a `ForeignNetwork` runs. With memory, each sequence starts an episode.

    Args:
        model: The model.
        framework: The backend on which a twin gives the gradients, if the model's own has none.
    """

    name = "twinrl"

    def __init__(self, model: BuiltModel, framework: str) -> None:
        self.model = model
        self.plan = model.plan
        self._framework = backends.resolve(framework)
        if self.plan.extra_inputs or self.plan.prev_actions or self.plan.prev_rewards:
            further = next(iter(self.plan.extra_inputs), "previous actions or rewards")
            raise UnsupportedError(
                f"the model also takes {further}, but a network of your own is given only observations."
            )

    def _outputs(self, runtime: Runtime, batch: Batch, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        plan, ops = self.plan, runtime.ops
        outputs = plan.forward(ops, runtime.layers, plan.gather(ops, batch.nest(tensors)))
        outputs = {name: x for name, x in outputs.items() if name not in ("state", "action_mask")}
        if plan.head is None:
            return outputs
        return outputs | derived_outputs(plan, ops, runtime.layers, outputs[plan.head.scores_key])

    def run(self, batch: Batch) -> dict[str, Array]:
        """Return its outputs, and those of `derived_outputs`."""
        runtime = backends.runtime(self.model)
        with runtime.exact():
            outputs = self._outputs(runtime, batch, [runtime.ops.asarray(x) for x in batch.arrays])
            return {name: np.array(runtime.ops.to_numpy(x)) for name, x in outputs.items()}

    def gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]:
        """Return, for each array of `batch`, the gradient of the sum of the outputs times their `coefficients`."""
        if backends.runtime(self.model).name == backends.REFERENCE_BACKEND:
            self.model = convert(self.model, self._framework)
        runtime = backends.runtime(self.model)
        ops = runtime.ops

        def loss(tensors: Sequence[Tensor]) -> Tensor:
            outputs = self._outputs(runtime, batch, tensors)
            return sum(ops.sum(outputs[name] * ops.asarray(x)) for name, x in coefficients.items())

        with runtime.exact():
            gradients = backends.load(runtime.name).input_gradients(
                loss, [ops.asarray(x) for x in batch.arrays]
            )
        assert gradients is not None
        return gradients

    def layers(self, batch: Batch) -> list[Node]:
        """Return a node for each layer, in the order that they ran."""
        runtime = backends.runtime(self.model)
        plan, ops = self.plan, runtime.ops
        watched = _Watched(runtime.layers)
        with runtime.exact():
            trace = plan.trace(ops, watched, plan.gather(ops, batch.nest(batch.arrays)))
            outputs = {name: np.array(ops.to_numpy(x)) for name, x in trace.items()}
            inputs = {name: np.array(ops.to_numpy(x)) for name, x in watched.inputs.items()}
        weights = runtime.get_weights()
        rows = {row.name: row for row in plan.summary}
        nodes = [Node("input", batch.arrays[0], place=Place("the input"))]

        def add_step(value: Array, name: str, before: Node) -> None:
            """Add what the layer `name` does besides its primitive, such as its activation."""
            row = rows.get(name)
            operation = "its scaling of the input" if row is None else row.activation or row.kind
            nodes.append(Node("pointwise", value, (before,), Place(name), operation))

        for traced, value in outputs.items():
            name = traced.removesuffix(" (output)")
            written = _written_layer(plan, name)
            if traced in inputs:
                primitive = plan.primitives[name]
                # With two towers, a layer does not always read the one that ran last.
                given = inputs[name]
                holders = (
                    node for node in reversed(nodes) if np.array_equal(node.value.ravel(), given.ravel())
                )
                before = next(holders, nodes[-1])
                add_step(given, before.name, before)
                own = {key: weights[canonical] for key, canonical in primitive.names.items()}
                settings = _settings(primitive, written)
                nodes.append(
                    Node(primitive.kind, value, (nodes[-1],), Place(name), primitive.kind, settings, own)
                )
            elif isinstance(written, MaxPool | AvgPool):
                settings = _pool_settings(written, nodes[-1].shape[1:])
                nodes.append(Node(written.type, value, (nodes[-1],), Place(name), written.type, settings))
            elif name != traced:
                add_step(value, name, nodes[-1])
        return nodes


def _written_layer(plan: Plan, name: str) -> object:
    """Return the part of the spec at a layer's dotted `name`. A shorthand such as `mlp` has none there."""
    part: Any = plan.spec
    for key in name.split("."):
        if isinstance(part, tuple) and key.isdecimal():
            part = part[int(key)] if int(key) < len(part) else None
        elif key == "value_tower" and plan.spec.value_tower == "separate":
            continue
        else:
            part = part.get(key) if isinstance(part, Mapping) else getattr(part, key, None)
    return part


def _settings(primitive: Primitive, written: object) -> dict[str, object]:
    """Return a primitive's settings as `core/foreign/graph.py` names them."""
    if isinstance(primitive, primitives.Conv):
        padding = written.padding if isinstance(written, Conv) else "same" if primitive.same else "valid"
        return {
            "stride": primitive.stride,
            "padding": margins(primitive.image, primitive.size, primitive.stride, padding),
        }
    if isinstance(primitive, primitives.Conv1d):
        margin = (
            same_padding(primitive.series[0], primitive.size, primitive.stride) if primitive.same else (0, 0)
        )
        if isinstance(written, Conv1d) and isinstance(written.padding, tuple):
            margin = written.padding
        return {"stride": (primitive.stride,), "padding": (margin,)}
    return {key: getattr(primitive, key) for key in ("epsilon", "groups") if hasattr(primitive, key)}


def _pool_settings(pool: MaxPool | AvgPool, shape: Shape) -> dict[str, object]:
    stride = pool.stride or pool.kernel
    settings: dict[str, object] = {"kernel": pool.kernel, "stride": stride}
    if len(shape) == 3:
        settings["padding"] = margins(shape, pool.kernel, stride, pool.padding)
    return settings
