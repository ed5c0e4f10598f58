"""The intrinsic curiosity module (Pathak et al., 2017).

Its models are `features`, `forward` (features and action to next features) and `inverse` (both sets of
features to a distribution over the action). A batch holds the observation under `inputs/`, its successor
under `next/`, and the action's fields under `action/`.
"""

from dataclasses import dataclass
from typing import Any

from twinrl.core.execution.learner import Learner, Tensors
from twinrl.core.learning import losses
from twinrl.core.learning.network import Models, Network
from twinrl.core.learning.packing import members
from twinrl.core.ops import Tensor


def measure_surprise(models: Models, batch: Tensors) -> Tensors:
    """Each row's `surprise`. The bonus is `eta` times that."""
    return {"surprise": _predict(models, batch, training=False)[0]}


def _predict(models: Models, batch: Tensors, training: bool) -> tuple[Tensor, Tensor, Any]:
    """The forward loss, both sets of features side by side, and the nested action."""
    ops, actions = models["inverse"].ops, models["inverse"].plan.actions
    before, after = (
        models["features"](members(at, batch), training)["features"] for at in ("inputs", "next")
    )
    action = actions.nest([batch[f"action/{field.name}"] for field in actions.fields])
    predicted = models["forward"]({"obs": ops.concat([before, actions.encode(ops, action)])})["features"]
    return losses.surprise(ops, predicted, after), ops.concat([before, after]), action


@dataclass(frozen=True, eq=False)
class CuriosityUpdate:
    """One step of all three models. The batch also holds `coefficients`, and perhaps each row's `weight`."""

    learner: Learner
    network: Network
    beta: float

    def __call__(self, state: Tensors, batch: Tensors) -> tuple[Tensors, Tensors]:
        return self.network.minimize(
            self.learner, state, lambda models: self.objective(models, batch), batch["coefficients"]
        )

    def objective(self, models: Models, batch: Tensors) -> tuple[Tensor, Tensors]:
        surprise, both, action = _predict(models, batch, training=True)
        mistake = -models["inverse"].distribution(models["inverse"]({"obs": both})).log_prob(action)
        inverse, forward = (
            losses.weighted(self.learner.ops, x, batch.get("weight")) for x in (mistake, surprise)
        )
        return losses.curiosity_loss(inverse, forward, self.beta), {
            "inverse_loss": inverse,
            "forward_loss": forward,
        }
