"""Q-learning's update, online and offline: DQN, its Rainbow additions, SARSA and CQL."""

from dataclasses import dataclass
from typing import Annotated, Literal

from twinrl.core.execution.learner import Learner, Tensors
from twinrl.core.learning import losses
from twinrl.core.learning.network import Bound, Models, Network
from twinrl.core.learning.optimizers import polyak_update
from twinrl.core.learning.packing import grouped, members
from twinrl.core.ops import Ops, Tensor
from twinrl.core.specs.options import AnyCase

ErrorLoss = Annotated[Literal["huber", "mse"], AnyCase]


@dataclass(frozen=True, eq=False)
class QUpdate:
    """One step of the network's `model` towards the values of its target, the vector `NAME.target`.

    For each row the batch holds the model's inputs under `inputs/`, the index of the `action`, the `reward`,
    the `discount` (0 at a true end) and the successor's inputs under `next/`. It also holds the optimiser's
    `coefficients`. These may be added:

    - `weight`: each row's share of the loss, in place of the mean.
    - `next_action`: the successor's action, for SARSA in place of the maximum.
    - `target_rate`: how far the target then moves towards the model.
    - `bootstrap` and `learn`, in place of `next/`, where rows are `[B, T]`: the successor's position among
      all `B * T` rows, and which rows count.

    The metrics hold each row's `q` and `error`, the priority for a replay.
    """

    learner: Learner
    network: Network
    double: bool = True
    loss: ErrorLoss = "huber"
    """Of a head without atoms. With atoms it is the cross-entropy."""
    conservative_weight: float = 0.0
    burn_in: int = 0
    """Where rows are `[B, T]`: how many first steps only warm up the memory. The metrics leave them out."""

    def __call__(self, state: Tensors, batch: Tensors) -> tuple[Tensors, Tensors]:
        network = self.network
        target = self.target(state, batch)
        if self.burn_in:
            target = target[:, self.burn_in :]
            batch = self._after_burn_in(state, batch)
        changes, metrics = network.minimize(
            self.learner, state, lambda models: self.objective(models, batch, target), batch["coefficients"]
        )
        if "target_rate" in batch:
            name = f"{network.name}.target"
            changes[name] = polyak_update(state[name], changes[network.name], batch["target_rate"])
        return changes, metrics

    def target(self, state: Tensors, batch: Tensors) -> Tensor:
        """Each row's target: a value, or probabilities over the atoms. No noise or dropout enters it."""
        ops, lagging = self.learner.ops, self.network.bind_target(self.learner.ops, state)["model"]
        following = _successors(lagging, batch)
        if "next_action" in batch:
            action = batch["next_action"]
        elif self.double:
            action = ops.argmax(_successors(self.network.bind(ops, state)["model"], batch)["q_values"])
        else:
            action = ops.argmax(following["q_values"])
        greedy = not (self.double or "next_action" in batch)
        value = ops.max(following["q_values"], -1) if greedy else ops.pick(following["q_values"], action)
        discount = batch["discount"]
        if "action_mask" in following:  # A successor with no possible action has no future.
            discount = ops.where(value > ops.lowest, discount, 0.0)
        if "atom_logits" not in following:
            return losses.td_target(batch["reward"], discount, value)
        support = lagging.plan.acting_head().support
        assert support is not None
        returns = losses.td_target(batch["reward"][..., None], discount[..., None], ops.asarray(support))
        return losses.project_distribution(ops, support, returns, ops.softmax(_atoms(ops, following, action)))

    def _after_burn_in(self, state: Tensors, batch: Tensors) -> Tensors:
        """Return the batch less its burn-in steps, starting from the memory that those steps lead to.

        They run here, outside the loss, so that no gradient flows through them (Kapturowski et al., 2019).
        """
        ops, steps = self.learner.ops, self.burn_in
        model = self.network.bind(ops, state)["model"]
        inputs = members("inputs", batch)
        memory = {name: x for name, x in inputs.items() if name.startswith("state.")}
        timed = {name: x for name, x in inputs.items() if not name.startswith(("state.", "noise."))}

        warmed = model({name: x[:, :steps] for name, x in timed.items()} | memory)["state"]
        rest = {name: x[:, steps:] for name, x in timed.items()}
        rest |= {f"state.{key}": ops.stop_gradient(x) for key, x in warmed.items()}
        for name, entry in model.plan.noise.items():
            noise = inputs[f"noise.{name}"]
            if entry.per_row:  # It is `[B * T, ...]`.
                noise = ops.reshape(noise, (*batch["action"].shape, *entry.shape))
                noise = ops.reshape(noise[:, steps:], (-1, *entry.shape))
            rest[f"noise.{name}"] = noise

        per_step = {name: batch[name][:, steps:] for name in ("action", "learn", "weight") if name in batch}
        return {**batch, **per_step, **grouped("inputs", rest)}

    def objective(self, models: Models, batch: Tensors, target: Tensor) -> tuple[Tensor, Tensors]:
        ops, action = self.learner.ops, batch["action"]
        outputs = models["model"](members("inputs", batch), training=True)

        def counted(rows: Tensor) -> Tensor:
            return ops.where(batch["learn"], rows, 0.0) if "learn" in batch else rows

        q = counted(ops.pick(outputs["q_values"], action))
        if "atom_logits" in outputs:
            error = total = counted(losses.cross_entropy(ops, target, _atoms(ops, outputs, action)))
        else:
            error = counted(q - target)
            total = losses.huber(ops, error) if self.loss == "huber" else error * error
        metrics = {"q": q, "error": error}
        if self.conservative_weight:
            metrics["penalty"] = counted(losses.conservative_penalty(ops, outputs["q_values"], action))
            total = total + metrics["penalty"] * self.conservative_weight
        return losses.weighted(ops, total, batch.get("weight")), metrics


def _successors(model: Bound, batch: Tensors) -> Tensors:
    """The model's outputs at each row's successor."""
    if "bootstrap" not in batch:
        return model(members("next", batch))
    ops, outputs = model.ops, model(members("inputs", batch))
    return {
        name: ops.take(ops.reshape(outputs[name], (-1, *outputs[name].shape[2:])), batch["bootstrap"])
        for name in ("q_values", "atom_logits", "action_mask")
        if name in outputs
    }


def _atoms(ops: Ops, outputs: Tensors, action: Tensor) -> Tensor:
    """The logits `[..., atoms]` of each row's action."""
    logits = outputs["atom_logits"]
    return ops.sum(ops.where((action[..., None] == ops.arange(logits.shape[-2]))[..., None], logits, 0.0), -2)
