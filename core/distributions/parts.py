"""What an algorithm may know of a policy's distribution, before the model is built."""

from typing import NamedTuple

from gymnasium import spaces

from twinrl.core.distributions.bounded import bounded_components, calls_for_squashing
from twinrl.core.distributions.gaussian import SquashedGaussian
from twinrl.core.graph.distribution import DISTRIBUTIONS
from twinrl.core.graph.factors import Factor


class DistributionPart(NamedTuple):
    """The distribution over one part of the action space."""

    type: str | None
    """The name of a built-in distribution. None for a user's own."""
    is_random: bool
    """Whether its draws take any noise."""
    reparameterized: bool
    """Whether a gradient flows through its draws."""
    is_bounded: bool
    """Whether that part is a `Box` with finite bounds."""


def describe_part(factor: Factor) -> DistributionPart:
    space = factor.layout.space
    return DistributionPart(
        type=DISTRIBUTIONS.name_of(factor.cls) if DISTRIBUTIONS.is_builtin(factor.cls) else None,
        is_random=bool(factor.noise),
        reparameterized=factor.cls.reparameterized,
        is_bounded=isinstance(space, spaces.Box) and space.is_bounded() and calls_for_squashing(space),
    )


def stays_in_bounds(factor: Factor) -> bool:
    """Return whether each of its draws is sure to lie in the action space."""
    space = factor.layout.space
    if not isinstance(space, spaces.Box) or factor.cls is not SquashedGaussian:
        return False
    return getattr(factor.options, "bounds", None) is None and bool(bounded_components(space).all())
