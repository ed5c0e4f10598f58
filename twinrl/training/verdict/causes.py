"""Why a model may not have learned, as measured on a sample of the run's recent steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from twinrl.core.execution.bound_model import BoundModel
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.graph.activations import ACTIVATIONS
from twinrl.core.heads.q import QHead
from twinrl.core.learning.action_scale import ActionScale
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Ops
from twinrl.core.spaces.field import Field
from twinrl.core.spaces.layout import Layout
from twinrl.numpy_backend.ops import NumpyOps
from twinrl.training.state import TrainState

_AT_A_BOUND = 0.98
"""Of the way from the middle of the range."""
_MOST_AT_BOUNDS = 0.8
_LEAST_VARIETY = 0.03
"""How far apart two of the policy's draws are, where two uniform ones count as 1."""
_MOST_BEYOND_ATOMS = 0.1
_MOST_DEAD = 0.8
_LEAST_SLOPE = 1e-3


class Cause(NamedTuple):
    name: str
    advice: str
    """What was measured, and what to try."""


def causes_in_model(state: TrainState, inputs: Arrays, replayed: ReplayBatch | None) -> Iterator[Cause]:
    """Yield those that the model that acts has, the likeliest first.

    Args:
        inputs: What the model has lately read.
        replayed: The steps that those belong to, if they come from a replay.
    """
    plan = state.plan
    if not plan.acting_head().are_q_values:
        yield from _causes_in_actions(state, inputs)
    elif replayed is not None:
        yield from _targets_beyond_atoms(state, replayed)
    yield from _dead_units(state, inputs)


def _causes_in_actions(state: TrainState, inputs: Arrays) -> Iterator[Cause]:
    plan = state.plan
    head, fields = plan.acting_head(), plan.actions.fields
    rng = np.random.default_rng(0)

    def actions(ops: Ops, vectors: Tensors, inputs: Tensors) -> Tensors:
        model: BoundModel = state.policy.bind(ops, vectors)
        outputs = model(inputs)
        own = model.distribution(outputs)
        chosen = {"best": own.mode(), "first": own.sample(rng), "second": own.sample(rng)}
        if "action_mask" in outputs:  # With equal logits, draws differ as often as the mask lets them.
            even = model.distribution(
                outputs | {head.scores_key: ops.zeros(ops.shape(outputs[head.scores_key]))}
            )
            chosen |= {"first even": even.sample(rng), "second even": even.sample(rng)}
        return {
            f"{name}/{field.name}": x
            for name, action in chosen.items()
            for field, x in zip(fields, plan.actions.flatten(action), strict=True)
        }

    drawn = state.engine.run_eagerly(actions, inputs)
    at_bounds = np.concatenate([_at_bounds(field, drawn[f"best/{field.name}"]) for field in fields])
    if at_bounds.size and at_bounds.mean() >= _MOST_AT_BOUNDS:
        yield Cause(
            "saturated actions",
            f"{at_bounds.mean():.0%} of the policy's actions lie at a bound, where it gets almost no gradient. "
            "Lower the learning_rate.",
        )
    varieties = [variety for field in fields if (variety := _variety(field, drawn)) is not None]
    if head.factors.noise_size and varieties and max(varieties) < _LEAST_VARIETY:
        yield Cause(
            "collapsed entropy",
            f"The policy's draws vary {max(varieties):.1%} as much as random ones, so it has stopped exploring. "
            "Lower the learning_rate, or give entropy more weight.",
        )


def _at_bounds(field: Field, actions: Array) -> Array:
    """Return a flag for each bounded, continuous component of each of the `actions [..., *field.shape]`."""
    if not isinstance(field.space, spaces.Box) or field.dtype.kind != "f":
        return np.zeros(0, bool)
    scale = ActionScale(Layout(field.space, "action"))
    is_bounded = np.isclose(scale.centre + scale.radius, field.high.ravel(), atol=0) & ~scale.fixed
    distances = np.abs(actions.reshape(-1, field.size) - scale.centre) / scale.radius
    return np.ravel(distances[:, is_bounded] >= _AT_A_BOUND)


def _variety(field: Field, drawn: Arrays) -> float | None:
    """Return how far two draws lie apart, as a share of that for uniform ones. None if there is no choice."""
    first, second = (field.clip_to_space(drawn[f"{name}/{field.name}"]) for name in ("first", "second"))
    if isinstance(field.space, spaces.Box):
        radius = ActionScale(Layout(field.space, "action")).radius
        own = (np.abs(first.astype(np.float64) - second).reshape(-1, field.size) / radius).mean()
        uniform = 2 / 3 * (field.low < field.high).mean()
    else:
        own = (first != second).mean()
        uniform = (1 - 1 / (field.high - field.low + 1)).mean()
        if f"first even/{field.name}" in drawn:
            uniform = (drawn[f"first even/{field.name}"] != drawn[f"second even/{field.name}"]).mean()
    return float(own / uniform) if uniform else None


def _targets_beyond_atoms(state: TrainState, batch: ReplayBatch) -> Iterator[Cause]:
    """The rewards, the values and the atoms are all in the run's units."""
    assert state.plan.spec.head is not None
    head = state.plan.spec.head.branches()[0]
    if not isinstance(head, QHead) or head.num_atoms == 1:
        return

    def values(ops: Ops, vectors: Tensors, inputs: Tensors) -> Tensors:
        return {"best": ops.max(state.policy.bind(ops, vectors)(inputs)["q_values"], axis=-1)}

    best = state.engine.run_eagerly(values, batch.next_obs)["best"]
    # Where the mask allows nothing, the best value is the lowest number, and there is no future.
    targets = batch.reward + batch.discount * np.where(best > state.engine.ops.lowest, best, 0)
    if batch.weight is not None:
        targets = targets[batch.weight > 0]
    share = ((targets < head.v_min) | (targets > head.v_max)).mean()
    if share >= _MOST_BEYOND_ATOMS:
        scale = state.value_scale
        units = "" if scale == 1 else f" in the run's units, in which 1 is a reward of {scale:.3g}"
        remedy = "Widen those" if state.plan.spec.scale_values else "Widen those, or leave them out"
        yield Cause(
            "targets beyond the atoms",
            f"{share:.0%} of the targets lie outside the head's v_min and v_max ({head.v_min:g} to "
            f"{head.v_max:g}{units}), where all values look alike. {remedy}.",
        )


def _dead_units(state: TrainState, inputs: Arrays) -> Iterator[Cause]:
    """A unit is dead if its activation is flat at every one of the inputs, so that no gradient passes it."""
    activations = _activations(state.plan)

    def layers(ops: Ops, vectors: Tensors, inputs: Tensors) -> Tensors:
        trace = state.plan.trace(ops, state.policy.bind(ops, vectors).layers, dict(inputs))
        found = {name: trace.get(name, trace.get(f"{name} (output)")) for name in activations}
        return {name: x for name, x in found.items() if x is not None}

    ops = NumpyOps("float64")
    shares = {}
    for name, x in state.engine.run_eagerly(layers, inputs).items():
        activate = ACTIVATIONS[activations[name]]
        highest = np.zeros(x.shape[-1])
        for rows in np.array_split(x.reshape(-1, x.shape[-1]), 1 + x.size // 100_000):  # An image has many.
            rows = rows.astype(np.float64)
            slopes = np.abs(activate(ops, rows) - activate(ops, rows - 0.01)) / 0.01
            highest = np.maximum(highest, slopes.max(axis=0, initial=0))
        shares[name] = (highest < _LEAST_SLOPE).mean()
    if shares and shares[worst := max(shares, key=shares.__getitem__)] >= _MOST_DEAD:
        yield Cause(
            "dead units",
            f"{shares[worst]:.0%} of the {activations[worst]} units of {worst} pass no gradient for any recent "
            "observation. Lower the learning_rate, or give the layers layer_norm.",
        )


def _activations(plan: Plan) -> dict[str, str]:
    """Return the activation that follows each layer that has one, by the layer's name."""
    return {row.name: row.activation for row in plan.summary if row.activation}
