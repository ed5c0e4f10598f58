"""Policies that do not explore."""

from collections.abc import Mapping

from gymnasium import spaces

from twinrl.core.distributions.discrete import require_space
from twinrl.core.distributions.squashing import Bounds, Squashed, require_squashable
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs import options as specs

_TOLERANCE = 1e-4


@DISTRIBUTIONS.register("deterministic")
class Deterministic(Distribution):
    """Puts all mass on one action.

    That action has the log-probability 0, as has any within 1e-4 of it, or of its nearest point in the space.
    """

    reparameterized = True
    per_leaf = True

    @classmethod
    def parameters(cls, space: spaces.Box, options: specs.Options) -> Mapping[str, Shape]:
        require_space("a deterministic", space, spaces.Box)
        return {"action": space.shape}

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self.mode()

    def mode(self) -> Tensor:
        return self.params["action"]

    def log_prob(self, actions: Tensor) -> Tensor:
        ops = self.ops
        own = self.mode()
        clipped = self.layout.fields[0].nearest(ops, own)

        def differs_from(target: Tensor) -> Tensor:
            return ops.abs(actions - target) > _TOLERANCE * (1 + ops.abs(target))

        misses = self.total(ops.cast(differs_from(own) & differs_from(clipped)))
        return ops.where(misses > 0, ops.lowest, self.entropy())

    def entropy(self) -> Tensor:
        # Zeros that depend on the parameters, so that a loss which holds them has a gradient.
        return self.total(0 * self.params["action"])

    def kl(self, other: "Deterministic") -> Tensor:
        return -other.log_prob(self.mode())


class SquashedDeterministicOptions(specs.Options):
    """The options of `squashed_deterministic`."""

    bounds: Bounds | None = None
    """Squashes into these, in place of the action space's bounds."""


@DISTRIBUTIONS.register("squashed_deterministic")
class SquashedDeterministic(Deterministic, Squashed):
    """Puts all mass on `tanh` of the network's output, stretched over the `Box`, as TD3's actor does."""

    Options = SquashedDeterministicOptions

    @classmethod
    def parameters(cls, space: spaces.Box, options: specs.Options) -> Mapping[str, Shape]:
        assert isinstance(options, SquashedDeterministicOptions)
        require_squashable("a squashed_deterministic", space, options.bounds)
        return super().parameters(space, options)

    def mode(self) -> Tensor:
        return self._squash(self.params["action"])
