"""A policy that does not explore."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from twinrl.core.distributions.discrete import require_space
from twinrl.core.graph.distribution import DISTRIBUTIONS, Distribution
from twinrl.core.ops import Shape, Tensor


@DISTRIBUTIONS.register("deterministic")
class Deterministic(Distribution):
    """All mass on one action. It has log-probability 0, to within 1e-4, and so has what `Policy` clips it to."""

    reparameterized = True
    per_leaf = True

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape]:
        require_space("a deterministic", space, spaces.Box)
        return {"action": space.shape}

    def draw(self, noise: Mapping[str, Tensor]) -> Tensor:
        return self.mode()

    def mode(self) -> Tensor:
        return self.params["action"]

    def log_prob(self, actions: Tensor) -> Tensor:
        ops, own = self.ops, self.params["action"]
        inside = self.layout.fields[0].nearest(ops, own)
        off, off_inside = (ops.abs(actions - x) > 1e-4 * (1 + ops.abs(x)) for x in (own, inside))
        misses = self.total(ops.cast(off & off_inside))
        return ops.where(misses > 0, ops.lowest, self.entropy())

    def entropy(self) -> Tensor:
        return self.total(0 * self.params["action"])

    def kl(self, other: "Deterministic") -> Tensor:
        return -other.log_prob(self.mode())
