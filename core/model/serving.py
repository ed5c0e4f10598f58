"""The whole policy as one function of named tensors: what an exported file computes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from twinrl.core.distributions.discrete import Bernoulli, Categorical, JointCategorical
from twinrl.core.distributions.product import Product
from twinrl.core.errors import InputError
from twinrl.core.graph.call import Layers
from twinrl.core.graph.reading import masked_fill
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops, Shape, Tensor
from twinrl.core.spaces.field import Field, constant
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path

Runner = Callable[[Mapping[str, Array]], dict[str, Array]]
"""An exported file, loaded in its runtime."""
_PORTABLE_INTEGERS = ("bool", "uint8", "int8", "int32", "int64")


class Port(NamedTuple):
    """An input of an exported file. `shape` leaves the batch axis out; `key` is its name inside the model."""

    name: str
    key: str
    shape: Shape
    dtype: str


def _code(match: re.Match[str]) -> str:
    return f"u{ord(match[0]):04x}"


def _plain(root: str, path: Path) -> str:
    text = re.sub(r"[^\x00-\x7f]", _code, "_".join([root, *map(str, path)]))
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).rstrip("_")


def _exact(root: str, path: Path) -> str:
    return f"{root}_{'__'.join(re.sub('[^a-z0-9_]', _code, str(key)) for key in path)}"


def _names(layout: Layout) -> dict[str, str]:
    """For each field, a name that every format accepts: lower-case ASCII letters, digits and underscores.

    Keys that would share a name are spelled exactly, so that none gets the name that another suggests.
    """
    plain = {field: _plain(layout.root, field.path) for field in layout.fields}
    uses = Counter(plain.values())
    return {f.name: name if uses[name] == 1 else _exact(layout.root, f.path) for f, name in plain.items()}


def _dtype(field: Field, kept: Collection[str] = ()) -> str:
    if field.dtype.kind == "f":
        return "float32"
    return field.dtype.name if field.dtype.name in kept else "int64"


class Serving:
    """One step for a batch. Memory comes in as `state_*` and goes out as `next_state_*`; zeros start an episode."""

    def __init__(self, plan: Plan, action_mask: bool = False, temperature: float | None = None) -> None:
        self.plan, self.temperature, head = plan, temperature, plan.head
        if temperature is not None and (head is None or not head.are_q_values):
            raise InputError("temperature applies to Q heads only.")
        self.action_names = _names(plan.actions)
        self.inputs = list(self._ports(action_mask))
        for name, uses in Counter([*(p.name for p in self.inputs), *self.action_names.values()]).items():
            if uses > 1:
                raise InputError(
                    f"the file would have two tensors named {name}. Rename that key of the space."
                )

    def _ports(self, action_mask: bool) -> Iterator[Port]:
        plan, names = self.plan, _names(self.plan.observations)
        for field in plan.observations.fields:
            yield Port(names[field.name], field.name, field.shape, _dtype(field, _PORTABLE_INTEGERS))
        if action_mask:
            rule = plan.acting_head().mask
            if rule.refusal:
                raise InputError(f"this model takes no action mask: {rule.refusal}.")
            yield Port("action_mask", "action_mask", (rule.size,), "bool")
        for field in plan.actions.fields if plan.prev_actions else ():
            yield Port(f"prev_{self.action_names[field.name]}", field.name, field.shape, _dtype(field))
        if plan.prev_rewards:
            yield Port("prev_reward", "prev_reward", (), "float32")
        for key, shape in plan.state_shapes.items():
            yield Port(_plain("state", (key,)), f"state.{key}", shape, "float32")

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
            decided[name] = masked_fill(ops, chances, sound, np.nan)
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
        return masked_fill(ops, x, sound, np.nan)
    outside = np.maximum(field.low.astype(np.int64), -(2**31) + 1) - 1
    return masked_fill(ops, ops.cast(x, "int"), sound, constant(ops, outside, "int"))
