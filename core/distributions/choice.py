"""The `distribution:` entry of a head: one distribution, or one for each part of the action space."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from gymnasium import spaces
from pydantic import TypeAdapter

from twinrl.core.distributions import deterministic  # noqa: F401  Importing it registers it.
from twinrl.core.distributions.discrete import Bernoulli, Categorical, MultiCategorical
from twinrl.core.distributions.gaussian import Gaussian
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.options import Options, text_keys
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import AsDict, chosen_by, loose


@dataclass(frozen=True)
class Choice:
    cls: type[Distribution]
    options: Options

    @property
    def type(self) -> str:
        return DISTRIBUTIONS.name_of(self.cls)

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **self.options.to_dict()}


@dataclass(frozen=True)
class PerPart:
    parts: dict[str, "Choice | PerPart"]

    def to_dict(self) -> dict[str, Any]:
        return {key: part.to_dict() for key, part in self.parts.items()}


def _choose(value: Any) -> Choice | PerPart:
    if isinstance(value, Choice | PerPart):
        return value
    if isinstance(value, list | tuple) or (
        isinstance(value, Mapping)
        and not any(loose(str(key)) == "type" and isinstance(item, str | type) for key, item in value.items())
    ):
        return PerPart(_PARTS.validate_python(text_keys(value)))
    cls, options = DISTRIBUTIONS.split(value)
    return Choice(cls, cls.Options.model_validate(options))


DistributionSpec = Annotated[Any, chosen_by(_choose), AsDict]
_PARTS = TypeAdapter(dict[str, DistributionSpec])
_DEFAULTS = {
    spaces.Discrete: Categorical,
    spaces.MultiDiscrete: MultiCategorical,
    spaces.MultiBinary: Bernoulli,
    spaces.Box: Gaussian,
}


def resolve_distribution(
    given: Choice | PerPart | None, space: Space, box: Choice | PerPart | None = None
) -> Choice | PerPart:
    """A choice for every leaf of `space` that `given` leaves open; for a `Box` it is `box`, if there is one."""
    parts = tree.children(space)
    if isinstance(given, Choice) and (parts is None or not given.cls.per_leaf):
        given.cls.parameters(space, given.options)
        return given
    named = {}
    if isinstance(given, PerPart):
        named = {tree.find_child(space, name)[0]: part for name, part in given.parts.items()}
    if box is not None and isinstance(space, spaces.Box):
        return resolve_distribution(box, space)
    if parts is None:
        return _choose(next(cls for kind, cls in _DEFAULTS.items() if isinstance(space, kind)))
    resolved = {}
    for key, part in parts:
        with at(str(key)):
            resolved[str(key)] = resolve_distribution(
                given if isinstance(given, Choice) else named.get(key), part, box
            )
    return PerPart(resolved)


def choices(
    resolved: Choice | PerPart, space: Space, path: Path = ()
) -> Iterator[tuple[Path, Space, Choice]]:
    """Each distribution with the part of the space that it covers, in the order of the leaves."""
    if isinstance(resolved, Choice):
        yield path, space, resolved
        return
    for key, part in tree.children(space) or ():
        yield from choices(resolved.parts[str(key)], part, (*path, key))
