"""The whole policy as one function of named tensors: what an exported file computes."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from twinrl.core.distributions.discrete import Bernoulli, Categorical, JointCategorical
from twinrl.core.distributions.product import Product
from twinrl.core.errors import InputError
from twinrl.core.networks.call import Layers
from twinrl.core.networks.plan import Plan
from twinrl.core.networks.reading import blank
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces.field import Field, constant

_PORTABLE_INTEGERS = ("bool", "uint8", "int8", "int32", "int64")


class Port(NamedTuple):
    """An input of an exported file. `shape` leaves the batch axis out; `key` is its name inside the model."""

    name: str
    key: str
    shape: Shape
    dtype: str


def _identifiers(names: Iterable[str]) -> dict[str, str]:
    """Names that every format accepts: lower-case letters, digits and underscores, each used once."""
    chosen: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        while plain in chosen.values():
            plain += "_2"
        chosen[name] = plain
    return chosen


def _dtype(field: Field) -> str:
    return (
        "float32"
        if field.dtype.kind == "f"
        else field.dtype.name
        if field.dtype.name in _PORTABLE_INTEGERS
        else "int64"
    )


class Serving:
    """One step for a batch. Memory comes in as `state_*` and goes out as `next_state_*`; zeros start an episode."""

    def __init__(self, plan: Plan, action_mask: bool = False, temperature: float | None = None) -> None:
        self.plan, self.temperature, head = plan, temperature, plan.head
        if temperature is not None and not (
            head is not None and head.key == "q_values" and 0 <= temperature < np.inf
        ):
            raise InputError("temperature applies to Q heads only, and must be a number from 0 up.")
        ports = [(field.name, field.name, field.shape, _dtype(field)) for field in plan.observations.fields]
        if action_mask:
            rule = plan.acting_head().mask
            if rule.refusal:
                raise InputError(f"this model takes no action mask: {rule.refusal}.")
            ports.append(("action_mask", "action_mask", (rule.size,), "bool"))
        if plan.prev_actions:
            ports += [(f"prev_{f.name}", f.name, f.shape, self._action_dtype(f)) for f in plan.actions.fields]
        if plan.prev_rewards:
            ports.append(("prev_reward", "prev_reward", (), "float32"))
        ports += [
            (f"state.{key}", f"state.{key}", shape, "float32") for key, shape in plan.state_shapes.items()
        ]
        names = _identifiers(port[0] for port in ports)
        self.inputs = [Port(names[name], *rest) for name, *rest in ports]  # type: ignore[arg-type]
        self.action_names = _identifiers(field.name for field in plan.actions.fields)

    @staticmethod
    def _action_dtype(field: Field) -> str:
        return "float32" if field.dtype.kind == "f" else "int64"

    def __call__(self, ops: Ops, layers: Layers, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        timed = self.plan.has_memory
        inputs = {
            port.key: tensors[port.name][:, None]
            if timed and not port.key.startswith("state.")
            else tensors[port.name]
            for port in self.inputs
        }
        outputs = self.plan.forward(ops, layers, inputs)
        state = outputs.pop("state", {})
        outputs = {key: x[:, 0] if timed else x for key, x in outputs.items() if key != "action_mask"}
        decided = {} if self.plan.head is None else self.decide(ops, layers, outputs[self.plan.head.key])
        carried = {
            f"next_{p.name}": state[p.key.removeprefix("state.")]
            for p in self.inputs
            if p.key.startswith("state.")
        }
        return decided | outputs | carried

    def decide(self, ops: Ops, layers: Layers, scores: Tensor) -> dict[str, Tensor]:
        """The deterministic action, and the probabilities of discrete ones.

        A row with a wrong input, or with no action left to choose, gets NaN, or one below the lowest action.
        """
        plan, head = self.plan, self.plan.acting_head()
        dist = plan.distribution(ops, layers, {head.key: scores}, self.temperature or 1.0)
        # Counted, since LiteRT's converter turns `not <=` into `>`, which a NaN passes.
        sound = ops.sum(ops.cast(ops.abs(scores) <= -ops.lowest), 1) == scores.shape[1]
        for part in dist.parts:
            if isinstance(part, Categorical):
                sound = sound & ~part.has_no_choice()
        decided = {}
        for field, x in zip(plan.actions.fields, plan.actions.flatten(dist.mode()), strict=True):
            decided[self.action_names[field.name]] = _member(ops, field, x, sound)
        for name, chances in self._probabilities(dist).items():
            decided[name] = blank(ops, chances, sound, np.nan)
        return decided

    def _probabilities(self, dist: Product) -> dict[str, Tensor]:
        ops, found, fields = dist.ops, {}, iter(self.plan.actions.fields)
        for part in dist.parts:
            first, *_ = (next(fields) for _ in part.layout.fields)
            name = self.action_names[first.name].replace("action", "probabilities", 1)
            if isinstance(part, JointCategorical) and not self.temperature:
                logits = part.params["logits"]
                found[name] = ops.one_hot(ops.argmax(logits), logits.shape[-1])
            elif isinstance(part, Categorical):
                found[name] = ops.softmax(part.logits())
            elif isinstance(part, Bernoulli):
                found[name] = ops.sigmoid(part.params["logits"])
        return found


def _member(ops: Ops, field: Field, x: Tensor, sound: Tensor) -> Tensor:
    """As `Field.member`, in a graph."""
    if not (field.discrete or field.binary):
        x = field.nearest(ops, x)
    if field.dtype.kind == "f":
        return blank(ops, x, sound, np.nan)
    outside = np.maximum(field.low.astype(np.int64), -(2**31) + 1) - 1
    return blank(ops, ops.cast(x, "int"), sound, constant(ops, outside, "int"))
