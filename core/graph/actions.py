"""How a head's outputs become actions: which masks apply, and which distribution follows."""

from collections.abc import Mapping

from twinrl.core.errors import InputError
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.factors import Factors
from twinrl.core.graph.masks import MaskRule
from twinrl.core.graph.observed_mask import Allowed
from twinrl.core.graph.primitives import Layers
from twinrl.core.graph.reading import as_tensor
from twinrl.core.ops import Ops, Tensor


class Actions:
    """What a head says about its actions. All routes of a head share one.

    The *scores* are the output that actions are chosen from: a distribution's parameters, or Q-values.

    Attributes:
        scores_key: The name of the scores among the outputs.
        are_q_values: Whether the scores hold a value for each action.
        factors: The distribution over each part of the action space.
        mask: The form of a mask that is passed in.
        returned_mask: The form of the `action_mask` among the outputs.
    """

    scores_key: str
    are_q_values = False
    factors: Factors
    mask: MaskRule
    returned_mask: MaskRule

    def to_returned_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        """Return booleans `[N, returned_mask.size]` for the booleans `[N, mask.size]` that were passed in."""
        return mask

    def apply_mask(self, ops: Ops, scores: Tensor, allowed: Allowed) -> Tensor:
        """Return `scores [..., size]` with `ops.lowest` for each choice that is not `allowed`."""
        return ops.where(allowed.flags, scores, ops.lowest)

    def distribution(
        self, ops: Ops, layers: Layers, outputs: Mapping[str, Tensor], temperature: float = 1.0
    ) -> ActionDistribution:
        """Return the distribution that a model's `outputs` stand for, with the scores divided by `temperature`."""
        if not isinstance(outputs, Mapping) or self.scores_key not in outputs:
            raise InputError(f"expected the model's outputs: a dict with {self.scores_key!r}.")
        scores = ops.cast(as_tensor(ops, outputs[self.scores_key], self.scores_key))
        mask = outputs.get("action_mask")
        if mask is not None:
            batch_shape = ops.shape(scores)[:-1]
            mask = ops.cast(self.returned_mask.gather(ops, mask, batch_shape), "bool")
            scores = self.apply_mask(ops, scores, Allowed(mask, {}))
        if temperature != 1:
            scores = _with_temperature(ops, scores, temperature)
        return ActionDistribution(ops, layers, self.factors, scores, mask, self.returned_mask)


def _with_temperature(ops: Ops, scores: Tensor, temperature: float) -> Tensor:
    """Divide the allowed scores by `temperature`. The best is subtracted first, so that none overflows."""
    masked = scores <= ops.lowest
    best = ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True))
    gaps = ops.where(masked, best, scores) - best
    return ops.where(masked, ops.lowest, gaps / temperature)
