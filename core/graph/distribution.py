"""What a distribution is. A new one declares `parameters` and `noise`, and gives `draw`, `mode` and `log_prob`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from twinrl.core.errors import UnsupportedError
from twinrl.core.graph.call import Forward
from twinrl.core.graph.scope import Scope
from twinrl.core.ops import Ops, Shape, Tensor
from twinrl.core.spaces.layout import Layout
from twinrl.core.spaces.tree import Space
from twinrl.core.specs import options as specs
from twinrl.core.specs.registry import Registry

NoiseKind = Literal["normal", "uniform", "gumbel"]
DISTRIBUTIONS: Registry["Distribution"] = Registry("distribution", "register_distribution")


class Free(NamedTuple):
    """A parameter that is a weight of the model, the same for every observation."""

    shape: Shape
    start: float = 0.0


class Distribution:
    """A distribution over an action space, or over one part of it.

    Every tensor has one leading axis, the rows. Actions are nested as the space is: ints for discrete leaves,
    with their `start` added, and floats for the rest.
    """

    Options: ClassVar[type[specs.Options]] = specs.Options
    """What a spec may say beside `type`."""
    reparameterized: ClassVar[bool] = False
    """Whether a draw is differentiable in the parameters, as SAC needs."""
    masked_parameter: ClassVar[str | None] = None
    """The parameter with one logit for each choice of the space's discrete leaves, if action masks apply."""
    per_leaf: ClassVar[bool] = False
    """Whether, chosen for a nested space, each leaf gets one of its own."""

    def __init__(
        self,
        ops: Ops,
        layout: Layout,
        options: Any,
        params: Mapping[str, Tensor],
        nets: Mapping[str, Callable[[Any], Tensor]],
    ) -> None:
        self.ops, self.layout, self.options, self.params, self.nets = ops, layout, options, params, nets

    @property
    def space(self) -> Any:
        return self.layout.space

    @classmethod
    def parameters(cls, space: Any, options: Any) -> Mapping[str, Shape | Free]:
        """The shape of each tensor that the model supplies, in order. Raise `SpecError` for an unfit space."""
        raise UnsupportedError(f"{cls.__name__} has no `parameters` method.")

    @classmethod
    def noise(cls, space: Any, options: Any) -> Mapping[str, tuple[NoiseKind, Shape]]:
        """The kind and shape of each random tensor that `draw` takes."""
        return {}

    @classmethod
    def networks(cls, scope: Scope, space: Space, options: Any) -> Mapping[str, Forward]:
        """Networks of its own, made with `scope`; `self.nets[name](x)` then runs one."""
        return {}

    def draw(self, noise: Mapping[str, Tensor]) -> Any:
        """The sample that `noise` stands for."""
        raise UnsupportedError(f"{type(self).__name__} has no `draw` method.")

    def draw_and_log_prob(self, noise: Mapping[str, Tensor]) -> tuple[Any, Tensor]:
        """Override it where the noise gives a more exact log-probability than the sample does."""
        actions = self.draw(noise)
        return actions, self.log_prob(actions)

    def mode(self) -> Any:
        """The action of a deterministic policy."""
        raise UnsupportedError(f"{type(self).__name__} has no `mode` method.")

    def log_prob(self, actions: Any) -> Tensor:
        """One value a row."""
        raise UnsupportedError(f"{type(self).__name__} has no `log_prob` method.")

    def entropy(self) -> Tensor:
        raise UnsupportedError(
            f"the entropy of {type(self).__name__} has no closed form. Estimate it as minus a sample's log-probability."
        )

    def kl(self, other: Any) -> Tensor:
        """KL(self || other), for another of the same class."""
        raise UnsupportedError(
            f"the KL divergence of {type(self).__name__} has no closed form. Estimate it from samples."
        )

    def total(self, x: Tensor) -> Tensor:
        """The sum over all axes but the rows."""
        return self.ops.sum(x, tuple(range(1, len(x.shape))))


DISTRIBUTIONS.base = Distribution
