"""The layers of an inferred network, each with its weights and its inputs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinrl.core.foreign.graph import Place
from twinrl.core.graph.layer import Layer
from twinrl.core.graph.ordering import inputs_first
from twinrl.core.layers.basic import Activate, Dense, Dropout
from twinrl.core.layers.images import Conv
from twinrl.core.layers.pointwise import Clip, Rescale, for_rows
from twinrl.core.layers.series import Conv1d
from twinrl.core.layers.shapes import Broadcast, Reshape
from twinrl.core.ops import Array, Shape
from twinrl.interop.native.activations import shortest


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One layer, or one part of the observation.

    Attributes:
        layer: Its spec. None for a part of the observation, whose name its `place` has.
        inputs: The steps that it reads, and plain numbers.
        shape: The shape of one row of its output.
        weights: By their names under the layer's own, such as `kernel`.
        place: Where the source has it.
    """

    layer: Layer | None
    inputs: tuple["Step | float", ...]
    shape: Shape
    weights: dict[str, Array] = field(default_factory=dict)
    place: Place = field(default_factory=Place)

    @property
    def sources(self) -> list["Step"]:
        """The inputs that are no plain numbers."""
        return [each for each in self.inputs if isinstance(each, Step)]

    def is_dense(self, activation: str | None = None) -> bool:
        """Return whether it is a dense layer over a whole row, with that `activation` or else with any."""
        layer = self.layer
        return isinstance(layer, Dense) and layer.flatten and activation in (None, layer.activation)


def steps_to(outputs: Sequence[Step]) -> list[Step]:
    """Return `outputs` and all that they depend on, each after its inputs."""
    return inputs_first(outputs, lambda step: step.sources)


class Steps:
    """Makes steps. One that is asked for twice is made once, so a value shares the layers that its source shares."""

    def __init__(self) -> None:
        self._made: dict[Hashable, list[Step]] = {}

    def add(
        self,
        layer: Layer | None,
        inputs: Sequence[Step | float],
        shape: Shape,
        weights: dict[str, Array] | None = None,
        place: Place | None = None,
    ) -> Step:
        step = Step(layer, tuple(inputs), shape, weights or {}, place or Place())
        # Another network may hold the same layer of the source under another name.
        owner = step.place.owner if step.weights or isinstance(layer, Dropout) else None
        alike = self._made.setdefault((layer or step.place.name, step.inputs, owner), [])
        for each in alike:
            if all(np.array_equal(x, each.weights[key]) for key, x in step.weights.items()):
                return each
        alike.append(step)
        return step

    def reshaped(self, step: Step, shape: Shape) -> Step:
        """Return the values of `step`, in their order, as rows of `shape`."""
        if step.shape == shape:
            return step
        step = before_reshape(step)
        return step if step.shape == shape else self.add(Reshape(shape=shape), [step], shape)

    def broadcast(self, step: Step, shape: Shape) -> Step:
        """Return `step` repeated to rows of `shape`, as NumPy would."""
        step = self.reshaped(step, (1,) * (len(shape) - len(step.shape)) + step.shape)
        return step if step.shape == shape else self.add(Broadcast(shape=shape), [step], shape)


def before_reshape(step: Step) -> Step:
    """Return the step that holds the same values in the same order, for a reader that takes any shape."""
    return step.sources[0] if isinstance(step.layer, Reshape) and step.layer.axes is None else step


def tidy(outputs: Sequence[Step]) -> list[Step]:
    """Return `outputs` as a person would write them: activations inside their layers, and constants combined."""
    steps = steps_to(outputs)
    readers = Counter([*outputs, *(each for step in steps for each in step.sources)])
    tidied: dict[Step, Step] = {}
    for step in steps:
        new = replace(step, inputs=tuple(tidied[x] if isinstance(x, Step) else x for x in step.inputs))
        if len(step.inputs) == 1 and readers[step.sources[0]] == 1:
            new = _merged(new.sources[0], new) or new
        tidied[step] = new

    finished: dict[Step, Step] = {}
    for step in steps_to([tidied[each] for each in outputs]):
        new = replace(step, inputs=tuple(finished[x] if isinstance(x, Step) else x for x in step.inputs))
        if isinstance(step.layer, Rescale):  # Only now, so that a product of numbers is rounded once.
            new = replace(
                new, layer=Rescale(center=_rounded(step.layer.center), factor=_rounded(step.layer.factor))
            )
        finished[step] = new.sources[0] if new.layer == Rescale() else new
    return [finished[tidied[each]] for each in outputs]


def _merged(first: Step, second: Step) -> Step | None:
    a, b = first.layer, second.layer
    if isinstance(a, Dense | Conv | Conv1d) and a.activation == "linear" and isinstance(b, Activate):
        return replace(first, layer=a.replace(activation=b.activation))
    if isinstance(a, Rescale) and isinstance(b, Rescale):
        center, factor, next_center, next_factor = (
            np.asarray(for_rows("", numbers, first.shape))
            for numbers in (a.center, a.factor, b.center, b.factor)
        )
        if factor.all():
            both = rescale(center + next_center / factor, factor * next_factor, first.shape)
            return replace(first, layer=both) if both else None
    if isinstance(a, Clip) or isinstance(b, Clip):  # A ReLU with a cap is often written as both.
        a, b = (Clip(low=0) if each == Activate(activation="relu") else each for each in (a, b))
    if isinstance(a, Clip) and isinstance(b, Clip):
        low = max((each.low for each in (a, b) if each.low is not None), default=None)
        high = min((each.high for each in (a, b) if each.high is not None), default=None)
        if low is None or high is None or low < high:
            return replace(first, layer=Clip(low=low, high=high))
    return None


_MOST_LISTED = 1024
_LARGEST_LISTED = 1e30


def rescale(center: Array, factor: Array, shape: Shape) -> Rescale | None:
    """Return the layer that gives `(x - center) * factor` for rows of `shape`, if a spec can list those numbers."""
    options = {}
    for key, given in (("center", center), ("factor", factor)):
        if not (np.abs(given) < _LARGEST_LISTED).all():
            return None
        if np.ptp(given) == 0:
            options[key] = given.flat[0].item()
            continue
        pixels = np.broadcast_to(given, shape).reshape(-1, shape[-1])
        listed = pixels[0] if (pixels == pixels[0]).all() else pixels.ravel()
        if listed.size > _MOST_LISTED:
            return None
        options[key] = listed.tolist()
    return Rescale(**options)


def _rounded(numbers: float | tuple[float, ...]) -> float | tuple[float, ...]:
    return tuple(map(shortest, numbers)) if isinstance(numbers, tuple) else shortest(numbers) + 0.0
