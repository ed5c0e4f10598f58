"""PPO: collect a rollout, estimate its advantages, and learn from it for some epochs."""

import functools
import json
from typing import Any

import numpy as np

from twinrl.core.errors import SpecError, UnsupportedError
from twinrl.core.execution.learner import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.graph.call import BoundLayers
from twinrl.core.learning.losses import generalized_advantages
from twinrl.core.learning.packing import grouped, members
from twinrl.core.learning.ppo import PpoUpdate
from twinrl.core.ops import Array
from twinrl.envs import Environments
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.algorithms import LONGEST_DEFAULT_SEQUENCE, Ppo
from twinrl.training.batches import draw_layer_noise, updates_at_once
from twinrl.training.collector import join_rows
from twinrl.training.config import RunConfig
from twinrl.training.minibatches import Minibatches
from twinrl.training.online import OnlineTrainer
from twinrl.training.rollouts import Rollout, flat_rows


class PpoTrainer(OnlineTrainer):
    def __init__(self, config: RunConfig, envs: Environments, model: Any, workers: Workers) -> None:
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, Ppo)
        self.settings = settings = config.algorithm
        steps, length = settings.rollout_steps, self._sequence_length()
        self.rollout = Rollout(self.collector, self.plan, steps, length, successors=bool(self.curiosity))
        self._minibatches = Minibatches(settings, length, self.plan.has_memory, workers)
        self._update = PpoUpdate(self.learner, self.network, settings.value_weight, settings.value_clip)
        self._entropy_bonus = max(settings.entropy_weight.start, settings.entropy_weight.end) > 0

    def _sequence_length(self) -> int:
        settings = self.settings
        if not self.plan.has_memory:
            if settings.sequence_length:
                raise SpecError(
                    "algorithm.sequence_length: the model has no memory, so rows are single steps."
                )
            return 1
        most = min(LONGEST_DEFAULT_SEQUENCE, settings.batch_size)
        return settings.sequence_length or next(
            n for n in range(most, 0, -1) if settings.rollout_steps % n == 0
        )

    def iterate(self) -> None:
        settings, rollout = self.settings, self.rollout
        noise = self.plan.draw_action_noise(self.acting_rng, (settings.rollout_steps, settings.num_envs))
        rollout.collect(self.actor, noise[:, self.rows])
        metrics: dict[str, float] = {}
        transitions = self._transitions()
        table = self._table(self._rewards(transitions, metrics), metrics)
        if self.statistics:
            self.observe(flat_rows({name: join_rows(self.workers, x, 1) for name, x in rollout.seen.items()}))
        metrics |= self._learn(table, transitions)
        self.steps += settings.rollout_steps * settings.num_envs
        self.tally.add(
            dict(zip(metrics, self._mean(list(metrics.values())).tolist(), strict=True)), self.steps
        )
        for part in self.workers.exchange(json.dumps(rollout.episodes).encode()):
            self.tally.add_episodes(json.loads(part))

    def _mean(self, values: Any) -> Array:
        """Over the workers."""
        return self.workers.sum(np.asarray(values, np.float64)) / self.workers.size

    def _transitions(self) -> Arrays:
        if not self.curiosity:
            return {}
        seen, outputs, following = map(
            flat_rows, (self.rollout.seen, self.rollout.outputs, self.rollout.following)
        )
        return self.curiosity.transitions(seen, members("action", outputs), following)

    def _rewards(self, transitions: Arrays, metrics: dict[str, float]) -> Array:
        """What the agent learns from: the environment's rewards, with any bonus, at the running scale."""
        rollout = self.rollout
        rewards = rollout.rewards
        metrics["reward"] = float(rewards.mean())
        if self.curiosity:
            bonus = self.curiosity.bonus(transitions).reshape(rewards.shape)
            rewards, metrics["curiosity_bonus"] = rewards + bonus, float(bonus.mean())
        if self.rewards:
            ends = rollout.terminated | rollout.truncated
            rewards = self.rewards(*(join_rows(self.workers, x, 1) for x in (rewards, ends)))[:, self.rows]
        return rewards

    def _table(self, rewards: Array, metrics: dict[str, float]) -> Arrays:
        """The rollout as flat rows, under the names that the update takes."""
        settings, rollout = self.settings, self.rollout
        values, ends = rollout.values, rollout.terminated | rollout.truncated
        discounts = settings.gamma * ~rollout.terminated
        advantages = generalized_advantages(
            rewards, values, rollout.next_values, discounts, ends, settings.gae_lambda
        )
        returns = advantages + values
        spread = float(returns.var())
        metrics["explained_variance"] = 1 - float(advantages.var()) / spread if 0 < spread < np.inf else 0.0
        columns = grouped("inputs", rollout.seen) | grouped("action", members("action", rollout.outputs))
        columns |= {"advantage": advantages, "return": returns}
        if settings.value_clip:
            columns["value"] = values
        if self.plan.has_memory:
            columns["inputs/episode_start"] = rollout.starts
        log_probs = rollout.log_probs(self.actor)
        metrics["entropy"] = -float(log_probs.mean())
        return flat_rows(columns) | {"log_prob": log_probs}

    def _learn(self, table: Arrays, transitions: Arrays) -> dict[str, float]:
        settings, cutter = self.settings, self._minibatches
        starts, rows, weights = cutter.draw(self.learning_rng)
        memory = grouped("inputs", flat_rows(self.rollout.memory))
        # The divergence is checked between epochs, so then no run of updates may span two.
        most = cutter.per_epoch if settings.target_kl else len(rows)
        size = updates_at_once(most, rows[0].size, {**table, **transitions})
        history: list[dict[str, float]] = []
        for first in range(0, len(rows), size):
            part = slice(first, first + size)
            batches = {name: column.take(rows[part], axis=0) for name, column in table.items()}
            batches |= {name: column.take(starts[part], axis=0) for name, column in memory.items()}
            history.append(self._run(batches, weights[part]))
            if self.curiosity:
                history[-1] |= self._learn_curiosity(transitions, rows[part], weights[part])
            self.updates += size
            if settings.target_kl and (first + size) % most == 0:
                divergence = np.mean([metrics["kl"] for metrics in history[-most // size :]])
                if self._mean([divergence])[0] > settings.target_kl:
                    break
        return {name: sum(metrics[name] for metrics in history) / len(history) for name in history[0]}

    def _run(self, batches: dict[str, Array], weight: Array) -> dict[str, float]:
        settings, count = self.settings, len(weight)
        if settings.normalize_advantages:
            batches["advantage"] = self._minibatches.standardize(batches["advantage"], weight)
        clip_range, rate = self.now(settings.clip_range), self.now(settings.learning_rate)
        noise = draw_layer_noise(self.plan, self.learning_rng, count, weight[0].size, self.workers)
        batches |= grouped("inputs", noise) | self._entropy_inputs(weight.shape)
        batches |= {"weight": weight, "clip_range": np.full(count, clip_range)}
        batches["coefficients"] = settings.optimizer.coefficients(rate, self.updates, count)
        results = self.learner.run(self._update, batches, self.actor.vectors)
        self.actor.refresh(results)
        with np.errstate(all="ignore"):
            change = np.expm1(results["log_ratio"])
            rows = {name: results[name] for name in ("policy_loss", "value_loss")}
            rows |= {"kl": change - results["log_ratio"], "clip_fraction": np.abs(change) > clip_range}
            metrics = {name: float(results[name].mean()) for name in ("loss", "grad_norm")}
            return metrics | {name: float((x * weight).sum()) / count for name, x in rows.items()}

    def _entropy_inputs(self, shape: tuple[int, ...]) -> dict[str, Array]:
        if not self._entropy_bonus:
            return {}
        inputs = {"entropy_weight": np.full(shape[0], self.now(self.settings.entropy_weight))}
        if not self._has_entropy:
            noise = self.plan.draw_action_noise(self.learning_rng, (self.workers.size, *shape))
            inputs["entropy_noise"] = noise[self.workers.rank]
        return inputs

    @functools.cached_property
    def _has_entropy(self) -> bool:
        """Whether the distribution's entropy has a closed form."""
        layers = BoundLayers(NUMPY_OPS, self.network.models["model"].get_weights())
        try:
            self.plan.distribution(
                NUMPY_OPS, layers, {"dist_inputs": self.rollout.outputs["dist_inputs"][0]}
            ).entropy()
        except UnsupportedError:
            return False
        return True

    def _learn_curiosity(self, transitions: Arrays, rows: Array, weight: Array) -> dict[str, float]:
        assert self.curiosity is not None
        rows = rows.reshape(len(rows), -1)
        batches = {name: column.take(rows, axis=0) for name, column in transitions.items()}
        batches["weight"] = weight.reshape(rows.shape)
        rate = self.now(self.curiosity.settings.learning_rate)
        return self.curiosity.learn(batches, self.learning_rng, rate, self.updates)
