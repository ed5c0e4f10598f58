"""What every head is, and the policy and actor-critic heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.encoder import Survey
from twinrl.core.graph.scope import Scope
from twinrl.core.heads.actions import Actions
from twinrl.core.ops import Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by, loose

HEADS: Registry["Head"] = Registry("head")


class Trunk(NamedTuple):
    """What reaches a head: rows of features for its policy and for its value, and the raw observation."""

    features: Tensor
    value_features: Tensor
    obs: Any


@dataclass
class Site:
    """Where a head is built: the width of its features, the raw observation's space, and the actions."""

    features: int
    space: Space
    actions: Actions
    has_memory: bool


Score = Callable[[Call, Trunk], dict[str, Tensor]]


class Head(Piece):
    registry = HEADS

    def survey(self, space: Space, actions: Layout, found: Survey) -> dict[Path, bool]:
        """The parts of the raw observation that this head reads, each with whether the encoder may see it too."""
        return {}

    def resolve(self, space: Space, actions: Layout) -> Self:
        return self

    def has_value(self) -> bool:
        return False

    def has_noisy_layers(self) -> bool:
        """Return whether the head explores by noise in its own weights."""
        return False

    def branches(self) -> tuple["Head", ...]:
        """Return the heads that compute this one's outputs: its routes, or else itself."""
        return (self,)

    def map_branches(self, change: Callable[["Head"], "Head"]) -> "Head":
        """Return a copy in which `change(branch)` takes the place of each of `branches()`."""
        return change(self)

    def accepted_values(self, space: Space) -> dict[tuple[str, int], tuple[int, ...]]:
        """Return the places of an observation in `space` where the head accepts only some values, and those values.

        A place is the name of a field, and a position in the flattened field. Checks that make up observations
        put each of the values there.
        """
        return {}

    def direct_scores(self, actions: Layout) -> int | None:
        """How many scores the encoder must give, if this head has no output layer."""
        return None

    def shared(self) -> dict[str, Any]:
        """The options on which all routes must agree."""
        raise NotImplementedError

    def plan_actions(self, scope: Scope, actions: Layout) -> Actions:
        raise NotImplementedError

    def build(self, scope: Scope, site: Site) -> Score:
        """Return `forward(call, trunk)`, which gives the outputs before any mask."""
        raise NotImplementedError


HEADS.base = Head


def _choose_head(value: Any) -> Any:
    untyped = isinstance(value, dict) and "type" not in map(loose, map(str, value))
    return Head.choose({"type": "actor_critic", **value} if untyped else value)


HeadSpec = Annotated[Head, chosen_by(_choose_head), AsDict]


def check_direct_scores(site: Site, needed: int, extras: dict[str, Any]) -> None:
    """With `output_layer: false` the encoder's output is the head's."""
    if used := [name for name, value in extras.items() if value]:
        raise SpecError(f"output_layer: false leaves no layers for {' or '.join(used)} to apply to.")
    if site.has_memory:
        raise SpecError(
            "output_layer: false takes the scores from the encoder, which leaves no place for memory."
        )
    if site.features != needed:
        raise SpecError(
            f"with output_layer: false the encoder must give {needed} scores, but it gives {site.features}."
        )
