"""DQN, with any of Rainbow's additions, and with memory as in R2D2."""

from typing import Any

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Arrays, Tensors
from twinrl.core.execution.workers import Workers
from twinrl.core.heads.actions import QActions
from twinrl.core.learning.network import Models
from twinrl.core.learning.packing import grouped
from twinrl.core.learning.q_learning import QUpdate
from twinrl.core.learning.schedules import Schedule, constant
from twinrl.core.ops import Array
from twinrl.envs import Environments
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.actor import flat_outputs
from twinrl.training.algorithms import Dqn
from twinrl.training.config import RunConfig
from twinrl.training.off_policy import OffPolicyTrainer

# A saved run holds null for these two defaults, so they can never change.
_EXPLORATION = Schedule(start=1, end=0.05, steps=10_000)
_TARGET_UPDATE_EVERY = 500
_WORST_ERROR_SHARE = 0.9


def _score(models: Models, inputs: Tensors) -> Tensors:
    return flat_outputs(models["model"](inputs))


def _score_with_noise(models: Models, inputs: Tensors) -> Tensors:
    model = models["model"]
    return flat_outputs(model.plan.forward(model.ops, model.layers, dict(inputs), exploring=True))


class DqnTrainer(OffPolicyTrainer):
    logged = ("loss", "grad_norm", "q")

    def __init__(self, config: RunConfig, envs: Environments, model: Any, workers: Workers) -> None:
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, Dqn) and isinstance(self.plan.head, QActions)
        self.settings, self._head = config.algorithm, self.plan.head
        settings, routes = self.settings, getattr(self.plan.spec.head, "routes", {0: self.plan.spec.head})
        defaults = Dqn()
        for name in ("sequence_length", "burn_in"):
            if getattr(settings, name) != getattr(defaults, name) and not self.plan.has_memory:
                raise SpecError(f"algorithm.{name}: the model has no memory, so rows are single steps.")
        noisy = [head.noisy for head in routes.values()]
        self._noisy = any(noisy)
        self._plain = not self._head.field.shape and self._head.field.lowest == 0
        """Whether an action is its own index."""
        self._epsilon = settings.epsilon or (constant(0) if all(noisy) else _EXPLORATION)
        burn_in = settings.burn_in if self.plan.has_memory else 0
        self.update = QUpdate(self.learner, self.network, settings.double, settings.loss, burn_in=burn_in)
        if self.plan.has_memory:
            self.rows_per_draw = settings.burn_in + settings.sequence_length + settings.n_step
        self._copy_to_target()

    def _copy_to_target(self) -> None:
        self.learner.write({"model.target": self.learner.read(["model"])["model"]})

    def iterate(self) -> None:
        before, every = self.steps, self.settings.target_update_every or _TARGET_UPDATE_EVERY
        super().iterate()
        if not self.settings.target_update_rate and self.steps // every > before // every:
            self._copy_to_target()

    def _present_epsilon(self) -> float:
        return 1.0 if self.steps < self.settings.learning_starts else self.now(self._epsilon)

    def act(self) -> tuple[list[Array], Arrays]:
        rng, inputs, count = self.acting_rng, self.collector.inputs(), self.settings.num_envs
        if self._noisy:
            noise = {f"noise.{name}": x for name, x in self.plan.draw_noise(rng, count).items()}
            outputs = self.actor(_score_with_noise, {**inputs, **noise})
        else:
            outputs = self.actor(_score, inputs)
        scores, mask = outputs["q_values"].reshape(count, -1), outputs.get("action_mask")
        if mask is not None:  # A compiled model cannot raise.
            self._head.returned_mask.refuse_empty_rows(NUMPY_OPS, mask)
        epsilon, choices = self._present_epsilon(), scores.argmax(1)
        for row, draw in enumerate(rng.random(count).tolist()):
            if draw < epsilon:
                legal = range(scores.shape[1]) if mask is None else np.flatnonzero(mask[row])
                choices[row] = legal[rng.integers(len(legal))]
        return [choices if self._plain else self._head.action(NUMPY_OPS, choices)], outputs

    def draw(self, count: int, beta: float) -> tuple[dict[str, Array], Array, Array]:
        settings, shape = self.settings, (count, self.settings.batch_size)
        drawn: Any
        if self.plan.has_memory:
            drawn = self.replay.sample_sequences(
                self.learning_rng,
                shape,
                settings.sequence_length,
                settings.burn_in,
                beta,
                self.collector.memory,
            )
            batches = grouped(
                "inputs", drawn.observation | drawn.first | {"episode_start": drawn.episode_start}
            )
            offsets = np.arange(settings.batch_size)[:, None] * self.rows_per_draw
            batches |= {"learn": drawn.learn, "bootstrap": drawn.bootstrap + offsets}
        else:
            drawn = self.replay.sample(self.learning_rng, shape, beta)
            batches = grouped("inputs", drawn.observation) | grouped("next", drawn.next_observation)
        actions = drawn.step[self._action_names[0]].reshape(-1, *self._head.field.shape)
        batches["action"] = self._head.index(NUMPY_OPS, actions).reshape(drawn.reward.shape)
        batches["reward"], batches["discount"] = drawn.reward, drawn.discount
        if settings.target_update_rate:
            batches["target_rate"] = np.full(count, settings.target_update_rate)
        return batches, drawn.weight, drawn.places

    def summarize(self, results: Arrays, batches: Arrays) -> dict[str, float]:
        metrics = super().summarize(results, batches)
        if "learn" in batches:
            metrics["q"] = float(results["q"].sum()) / max(int(batches["learn"].sum()), 1)
        return metrics

    def priorities(self, results: Arrays, batches: Arrays) -> Array:
        """A sequence's is mostly its worst error, since a mean would wash that out (Kapturowski et al., 2019)."""
        errors: Array = np.abs(results["error"])
        if "learn" in batches:
            mean = errors.sum(-1) / np.maximum(batches["learn"].sum(-1), 1)
            errors = _WORST_ERROR_SHARE * errors.max(-1) + (1 - _WORST_ERROR_SHARE) * mean
        return errors

    def report(self) -> dict[str, float]:
        return super().report() | {"epsilon": self._present_epsilon()}
