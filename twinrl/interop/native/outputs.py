"""Decide which of a network's outputs are its scores, and which is its value."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.foreign.graph import Node
from twinrl.core.foreign.moves import concatenated, reshaped
from twinrl.core.foreign.network import Batch, ForeignNetwork, RoundingErrors
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Shape
from twinrl.interop.native import naming

_NAME = "output"


class Joined(ForeignNetwork):
    """Some outputs of a network, side by side as its only one.

    Args:
        network: The user's.
        shapes: The shape of each of those outputs, by name, for one batch.
        batch_shape: That batch's leading axes.
    """

    def __init__(self, network: ForeignNetwork, shapes: Mapping[str, Shape], batch_shape: Shape) -> None:
        self.backend = network.backend
        self.name = network.name
        self.parameter_count = network.parameter_count
        self._network = network
        self._batch_rank = len(batch_shape)
        self._shapes = {name: shape[self._batch_rank :] for name, shape in shapes.items()}

    def _join(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate([x.reshape(*x.shape[: self._batch_rank], -1) for x in arrays], -1)

    def jittered(self, errors: RoundingErrors) -> contextlib.AbstractContextManager[object]:
        return self._network.jittered(errors)

    def _run(self, batch: Batch) -> dict[str, Array]:
        outputs = self._network.run(batch)
        return {_NAME: self._join([outputs[name] for name in self._shapes])}

    def _gradients(self, batch: Batch, coefficients: Mapping[str, Array]) -> list[Array]:
        widths = [math.prod(shape) for shape in self._shapes.values()]
        parts = np.split(coefficients[_NAME], np.cumsum(widths)[:-1], -1)
        by_name = {
            name: x.reshape(x.shape[:-1] + shape)
            for (name, shape), x in zip(self._shapes.items(), parts, strict=True)
        }
        return self._network.gradients(batch, by_name)

    def _record(self, batch: Batch) -> dict[str, Node]:
        outputs = self._network.record(batch)
        nodes = [outputs[name] for name in self._shapes]
        if any(node.kind == "constant" for node in nodes):
            raise UnsupportedError(
                f"an output of {self.name} does not come from the observation through its framework's "
                "operations, so it cannot be followed."
            )
        rank = self._batch_rank
        flat = [reshaped(node, (*node.shape[:rank], math.prod(node.shape[rank:]))) for node in nodes]
        return {_NAME: concatenated(flat, -1)}

    def node(self, batch: Batch) -> Node:
        """Return the node of its output, `[*batch_shape, size]`."""
        return self.record(batch)[_NAME]


class Outputs(NamedTuple):
    """A source's scores, its value if it has one, and the width of each output that is neither."""

    scores: Joined
    value: Joined | None
    left_over: dict[str, int]


def choose_outputs(
    network: ForeignNetwork, value: ForeignNetwork | None, plan: Plan, batch: Batch
) -> Outputs:
    """Return what `network`, and `value` if that is given, give for the head of `plan`."""
    batch_shape = batch.arrays[0].shape[: 2 if plan.has_memory else 1]
    shapes = _float_outputs(network, batch, batch_shape)
    widths = _widths(shapes, batch_shape)
    score_names = naming.score_names(network.name, widths, None if plan.head is None else plan.head.factors)
    wanted = sum(widths[name] for name in score_names)
    scores = Joined(network, {name: shapes[name] for name in score_names}, batch_shape)
    others = [name for name in shapes if name not in score_names]

    joined_value = None
    if value is not None:
        given = _float_outputs(value, batch, batch_shape)
        name = naming.named_value(_widths(given, batch_shape)) or next(iter(given))
        shape = given[name]
        if math.prod(shape) != math.prod(batch_shape):
            raise InputError(f"value: expected one number for each observation, got the shape {shape}.")
        joined_value = Joined(value, {name: shape}, batch_shape)
    elif plan.head is not None and not plan.head.are_q_values:
        singles = [name for name in others if widths[name] == 1 and not naming.word(name)]
        # Beside one mean, an unnamed number may as well be its log-std.
        is_clear = len(singles) == 1 and (wanted != 1 or shapes[singles[0]] != shapes[score_names[0]])
        named_value = naming.named_value({name: widths[name] for name in others})
        value_name = named_value or (singles[0] if is_clear else None)
        if value_name is not None:
            joined_value = Joined(network, {value_name: shapes[value_name]}, batch_shape)
            others.remove(value_name)
    return Outputs(scores, joined_value, {name: widths[name] for name in others})


def _widths(shapes: Mapping[str, Shape], batch_shape: Shape) -> dict[str, int]:
    return {name: math.prod(shape[len(batch_shape) :]) for name, shape in shapes.items()}


def _float_outputs(network: ForeignNetwork, batch: Batch, batch_shape: Shape) -> dict[str, Shape]:
    """Return the shape of each output that has floats for each observation. A memory's state is no such output."""
    try:
        outputs = network.run(batch)
    except InputError as error:
        if error.__cause__ is None or len(batch_shape) > 1:
            raise
        hint = "If it has a memory and takes sequences, give spec=."
        raise InputError(f"{str(error).rstrip('.')}. {hint}") from error.__cause__
    shapes = {
        name: x.shape
        for name, x in outputs.items()
        if x.dtype.kind == "f" and x.shape[: len(batch_shape)] == batch_shape
    }
    if not shapes:
        first = next(iter(outputs.values()))
        raise InputError(
            f"{network.name} gives {first.dtype} of shape {first.shape} for a batch of {batch_shape}. "
            "It must give floats for each observation: logits, means or values."
        )
    return shapes
