"""The layers of an inferred stack, each with its weights."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.layer import Layer
from twinrl.core.layers.basic import Activate, Dense, Residual
from twinrl.core.layers.images import Conv
from twinrl.core.layers.pointwise import Clip, Rescale
from twinrl.core.layers.series import Conv1d
from twinrl.core.ops import Array
from twinrl.interop.native.activations import shortest

MAX_CONSTANTS = 20_000
"""How many numbers one `rescale` may list, so that the spec stays within the size of a file."""


@dataclass(frozen=True, eq=False)
class Step:
    """One layer of a stack.

    Attributes:
        layer: Its spec.
        weights: By their short keys. Until `tidy`, a `rescale` has here the `gain` and `shift` of each value.
        owner: What tells the source's layer from another that has equal weights.
        inner: The steps of a residual block.
    """

    layer: Layer
    weights: dict[str, Array] = field(default_factory=dict)
    owner: Hashable = None
    inner: tuple["Step", ...] = ()

    def is_same(self, other: "Step") -> bool:
        """Return whether both come from one layer of the source, or have no weights and compute the same."""
        return (
            (self.layer, self.owner) == (other.layer, other.owner)
            and all(np.array_equal(x, other.weights[key]) for key, x in self.weights.items())
            and all(map(Step.is_same, self.inner, other.inner))
        )

    def is_dense(self, activation: str) -> bool:
        return isinstance(self.layer, Dense) and self.layer.activation == activation


def block_of(steps: Sequence[Step]) -> Residual:
    """Return the residual block around `steps`."""
    return Residual(layers=tuple(step.layer for step in steps) or (Activate(activation="linear"),))


def tidy(steps: Sequence[Step]) -> list[Step]:
    """Return `steps` as a person would write them: activations inside their layers, and constants combined."""
    merged: list[Step] = []
    for step in steps:
        both = _merged(merged[-1], step) if merged else None
        if both is None:
            merged.append(step)
        else:
            merged[-1] = both
    finished = [_finished(step) for step in merged]
    return [step for step in finished if step.layer != Rescale()]


def _merged(first: Step, second: Step) -> Step | None:
    a, b = first.layer, second.layer
    if isinstance(a, Dense | Conv | Conv1d) and a.activation == "linear" and isinstance(b, Activate):
        return replace(first, layer=a.replace(activation=b.activation))
    if isinstance(a, Rescale) and isinstance(b, Rescale):
        gain, shift = second.weights["gain"], second.weights["shift"]
        return Step(a, {"gain": first.weights["gain"] * gain, "shift": first.weights["shift"] * gain + shift})
    if isinstance(a, Clip) or isinstance(b, Clip):  # A ReLU with a cap is often written as both.
        a, b = (Clip(low=0) if each == Activate(activation="relu") else each for each in (a, b))
    if isinstance(a, Clip) and isinstance(b, Clip):
        low = max((each.low for each in (a, b) if each.low is not None), default=None)
        high = min((each.high for each in (a, b) if each.high is not None), default=None)
        if low is None or high is None or low < high:
            return Step(Clip(low=low, high=high))
    return None


def _finished(step: Step) -> Step:
    if step.inner:
        inner = tidy(step.inner)
        return Step(block_of(inner), inner=tuple(inner))
    if not isinstance(step.layer, Rescale):
        return step
    gain, shift = step.weights["gain"], step.weights["shift"]
    if (shift[gain == 0] != 0).any() or not np.isfinite([gain, shift]).all():
        raise UnsupportedError("the network's scaling replaces a value with a constant, or divides by 0.")
    center = -shift / np.where(gain == 0, 1, gain) + 0.0  # The sum makes a minus zero plain.
    return Step(Rescale(center=_listed(center), factor=_listed(gain)))


def _listed(values: Array) -> float | tuple[float, ...]:
    """Return the fewest numbers from which `rescale` makes `values`, which has the shape of a row."""
    pixels = values.reshape(-1, values.shape[-1])
    if (values == values.flat[0]).all():
        return shortest(values.flat[0])
    listed = pixels[0] if (pixels == pixels[0]).all() else values.ravel()
    if listed.size > MAX_CONSTANTS:
        raise UnsupportedError(
            f"the network scales by {listed.size:,} constants, over the limit of {MAX_CONSTANTS:,}. "
            "Give spec=, with a normalize preprocessor."
        )
    return tuple(map(shortest, listed))


def named_weights(steps: Sequence[Step], prefix: str) -> dict[str, Array]:
    """Return the weights of `steps` by canonical name, for a list of layers at `prefix`."""
    weights: dict[str, Array] = {}
    for index, step in enumerate(steps):
        weights |= {f"{prefix}.{index}.{key}": x for key, x in step.weights.items()}
        weights |= named_weights(step.inner, f"{prefix}.{index}.layers")
    return weights
