"""PPO's update (Schulman et al., 2017)."""

from dataclasses import dataclass

from twinrl.core.distributions.product import Product
from twinrl.core.execution.learner import Learner, Tensors
from twinrl.core.learning import losses
from twinrl.core.learning.network import Models, Network
from twinrl.core.learning.packing import members
from twinrl.core.ops import Tensor


@dataclass(frozen=True, eq=False)
class PpoUpdate:
    """One step on a minibatch, whose rows are `[B]`, or `[B, T]` with memory.

    For each row the batch holds the model's inputs under `inputs/`, the action's fields under `action/`,
    `log_prob`, `advantage`, `return`, a `weight` (they sum to 1), and with `value_clip` the old `value`.
    It also holds `clip_range`, the optimiser's `coefficients`, and `entropy_weight` if there is a bonus.
    Where the entropy has no closed form, `entropy_noise` gives the sample that estimates it.
    """

    learner: Learner
    network: Network
    value_weight: float
    value_clip: float | None = None

    def __call__(self, state: Tensors, batch: Tensors) -> tuple[Tensors, Tensors]:
        return self.network.minimize(
            self.learner, state, lambda models: self.objective(models, batch), batch["coefficients"]
        )

    def objective(self, models: Models, batch: Tensors) -> tuple[Tensor, Tensors]:
        """The loss, and each row's parts of it. Summing those on the host spares the update the work."""
        ops, model = self.learner.ops, models["model"]
        outputs = model(members("inputs", batch), training=True)
        distribution, actions = model.distribution(outputs), model.plan.actions
        action = actions.nest([batch[f"action/{field.name}"] for field in actions.fields])
        log_ratio = distribution.log_prob(action) - batch["log_prob"]
        policy_loss = losses.clipped_surrogate(
            ops, ops.exp(log_ratio), batch["advantage"], batch["clip_range"]
        )
        if self.value_clip is None:
            value_loss = losses.squared_error(outputs["value"], batch["return"])
        else:
            value_loss = losses.clipped_value_error(
                ops, outputs["value"], batch["value"], batch["return"], self.value_clip
            )
        total = policy_loss + value_loss * self.value_weight
        if "entropy_weight" in batch:
            total = total - _entropy(distribution, batch) * batch["entropy_weight"]
        rows = {"policy_loss": policy_loss, "value_loss": value_loss, "log_ratio": log_ratio}
        return ops.sum(total * batch["weight"]), rows


def _entropy(distribution: Product, batch: Tensors) -> Tensor:
    if "entropy_noise" not in batch:
        return distribution.entropy()
    if all(part.reparameterized for part in distribution.parts):
        return -distribution.sample_and_log_prob(noise=batch["entropy_noise"])[1]
    # No gradient passes through this sample, so the score function carries it: -log p * grad log p.
    ops, layout = distribution.ops, distribution.layout
    sample = layout.flatten(distribution.sample(noise=batch["entropy_noise"]))
    log_prob = distribution.log_prob(layout.nest([ops.stop_gradient(x) for x in sample]))
    held = ops.stop_gradient(log_prob)
    return -held * (1 + log_prob - held)
