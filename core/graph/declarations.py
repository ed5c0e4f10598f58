"""What the parts of one model declare while its plan is made: primitives, noise and state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from twinrl.core.errors import SpecError, suggest
from twinrl.core.graph.primitives import Primitive
from twinrl.core.ops import Shape
from twinrl.core.specs.places import within

MAX_LAYERS = 20_000
MAX_PARAMETERS = 1_000_000_000


class SummaryRow(NamedTuple):
    """A line of a model's summary: a layer's dotted name, its kind, and the shape of one row of its output."""

    name: str
    kind: str
    shape: Shape
    activation: str | None = None
    """The activation that follows the layer, if one does."""


class NoiseInput(NamedTuple):
    """A random input of training mode: one draw of `shape` for the call, or with `per_row` one for each row."""

    kind: Literal["normal", "uniform"]
    shape: Shape
    per_row: bool


@dataclass
class Declarations:
    """Everything that the parts of one model have declared, by dotted name and in order.

    Attributes:
        frozen: The places that the spec's `freeze` lists.
        primitives: The layers that a backend must build.
        noise: The random inputs.
        state: The shape of each entry of the memory's state, without the batch axis.
        summary: One row for each layer, with weights or without.
    """

    frozen: Sequence[str] = ()
    primitives: dict[str, Primitive] = field(default_factory=dict)
    noise: dict[str, NoiseInput] = field(default_factory=dict)
    state: dict[str, Shape] = field(default_factory=dict)
    summary: list[SummaryRow] = field(default_factory=list)

    def add_summary_row(self, row: SummaryRow) -> None:
        """Append `row`, unless the model already has as many layers as are allowed."""
        if len(self.summary) >= MAX_LAYERS:
            raise SpecError(f"the model has more than {MAX_LAYERS:,} layers, which is the limit.")
        self.summary.append(row)

    def check_size(self) -> None:
        """Refuse a model that is too large, before anything of its size is allocated."""
        count = 0
        for primitive in self.primitives.values():
            count += sum(parameter.size for parameter in primitive.parameters.values())
        if count > MAX_PARAMETERS:
            raise SpecError(f"the model has {count:,} parameters, over the limit of {MAX_PARAMETERS:,}.")

    def check_frozen(self) -> None:
        """Refuse an entry of `freeze` that covers no weights."""
        for place in self.frozen:
            if any(within(name, place) for name in self.primitives):
                continue
            known = self._places_with_weights()
            if "." not in place:
                known = {name for name in known if "." not in name}
            raise SpecError(f"freeze: no layer with weights is at {place!r}. {suggest(place, known)}")

    def _places_with_weights(self) -> set[str]:
        places = set()
        for primitive in self.primitives.values():
            for depth in range(1, len(primitive.path) + 1):
                places.add(".".join(primitive.path[:depth]))
        return places
