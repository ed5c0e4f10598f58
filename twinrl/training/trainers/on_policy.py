"""Learn from rollouts: collect one, estimate its advantages, and go over it in minibatches for some epochs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import PRIORITY
from twinrl.core.execution.network import POLICY
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.batches import RolloutBatch, Trajectories
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.envs.episode_metrics import mean_metrics
from twinrl.envs.stepping import Environments
from twinrl.training.additions.addition import Experience, Transitions
from twinrl.training.algorithm import LONGEST_DEFAULT_SEQUENCE, RolloutAlgorithm
from twinrl.training.config.online import RunConfig
from twinrl.training.experience.action_noise import ActionNoise
from twinrl.training.experience.exploration import Explorer, SampleFromPolicy
from twinrl.training.experience.minibatches import Minibatches, Selection, updates_at_once
from twinrl.training.experience.rollouts import Rollout, flat_rows
from twinrl.training.experience.windows import with_final_observations
from twinrl.training.trainers.online import OnlineTrainer, Sample

Metrics = dict[str, float]
_NUMBERS_OF_A_STEP = 4
"""About how many float64 a row of a minibatch holds beside its observation and its action."""


class RolloutTrainer(OnlineTrainer):
    def __init__(self, config: RunConfig, envs: Environments, model: BuiltModel, workers: Workers) -> None:
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, RolloutAlgorithm)
        self.algorithm = config.algorithm
        self.updater = self.make_updater(self.algorithm.update, self.actor.vector_names)
        length = self._sequence_length()
        self.rollout = Rollout(self.collector, self.plan, self.algorithm.rollout_steps, length)
        with at("algorithm"):
            exploration = self.algorithm.explore(self.plan)
        self._explorer: Explorer | None = None
        """None if the policy samples. The noise of a whole rollout is then drawn at once, for all workers."""
        if isinstance(exploration, SampleFromPolicy):
            self._action_noise = ActionNoise(self.plan, exploration.noise_color, self.rows, config.seed)
        elif workers.size > 1:
            raise SpecError(
                f"{self.algorithm.type} does not sample from its policy, so it trains in one process."
            )
        else:
            self._explorer = self.start_explorer(exploration)
        self.open_pool(exploration)
        self._minibatches = Minibatches(
            length,
            self.plan.has_memory,
            workers,
            num_envs=self.rows,
            rollout_steps=self.algorithm.rollout_steps,
            epochs=self.algorithm.epochs,
            batch_size=self.algorithm.batch_size,
        )

    def _sequence_length(self) -> int:
        algorithm = self.algorithm
        if not self.plan.has_memory:
            return 1
        longest = min(LONGEST_DEFAULT_SEQUENCE, algorithm.batch_size)
        divisors = (length for length in range(longest, 0, -1) if algorithm.rollout_steps % length == 0)
        return algorithm.sequence_length or next(divisors)

    def iterate(self) -> None:
        rollout = self.rollout
        self._collect()
        all_taken = self.workers.join_rows(rollout.taken, axis=1)
        if not all_taken.any():  # A vector environment has only reset, or every agent still waits.
            self.steps += self.steps_in(all_taken)
            return

        next_obs = rollout.next_obs if any(addition.reads_next_obs for addition in self.additions) else {}
        transitions = Transitions(*map(flat_rows, (rollout.obs, rollout.actions, next_obs)))
        experience = self.with_additions(
            Experience(
                transitions,
                rollout.rewards,
                rollout.terminated | rollout.truncated,
                rollout.terminated,
                rollout.taken,
                {"reward": rollout.rewards},
            )
        )
        metrics = {name: self._mean_over_steps(values) for name, values in experience.metrics.items()}
        change = self.before_learning()
        rollout.values = rollout.values * change
        rollout.next_values *= change
        steps = self._with_advantages(self.scaled(experience.rewards))
        taken = rollout.taken.ravel()
        metrics["explained_variance"] = _explained_variance(steps.returns[taken], steps.advantage[taken])
        if steps.log_prob is not None:
            metrics["entropy"] = -self._mean_over_steps(steps.log_prob)
        metrics |= self._learn(steps, transitions)
        # Statistics change only now, so that the updates began with the very policy that acted.
        if self.state.statistics:
            self.observe({name: self.workers.join_rows(x, 1)[all_taken] for name, x in rollout.obs.items()})
        self.steps += self.steps_in(all_taken)
        self.tally.add(self.mean_over_workers(metrics), self.steps)
        for episodes in self.workers.exchange_values([rollout.episodes, rollout.episode_metrics]):
            self.tally.add_episodes(*episodes)

    def _collect(self) -> None:
        steps, explorer = self.algorithm.rollout_steps, self._explorer
        self.collector.mark(self.acting_rng, steps, self.workers)
        if explorer:
            self.rollout.explore(self.actor, lambda: explorer.act(self.moment()))
        else:
            noise = self._action_noise.draw(self.acting_rng, self.collector.envs.steps_per_copy, steps)
            self.rollout.sample(self.actor, noise[:, self.own_envs])

    def sample(self, rng: np.random.Generator, steps: int) -> Sample | None:
        rollout = self.rollout
        if not rollout.actions or not rollout.taken.any():
            return None
        rewards = rollout.rewards[rollout.taken]
        if self.plan.has_memory:
            length = min(steps, len(rollout.taken))
            envs = slice(steps // length)
            timed = rollout.obs | {"episode_start": rollout.starts}
            inputs = {name: x[:length, envs].swapaxes(0, 1) for name, x in timed.items()}
            inputs |= {name: x[0, envs] for name, x in rollout.memory.items()}
            count = inputs["episode_start"].size
        else:
            rows = rng.permutation(np.flatnonzero(rollout.taken))[:steps]
            inputs, count = _take(flat_rows(rollout.obs), rows), len(rows)
        return Sample(count, inputs, (float(rewards.min()), float(rewards.max())))

    def _mean_over_steps(self, values: Array) -> float:
        of_steps = values.ravel()[self.rollout.taken.ravel()]
        return float(of_steps.mean()) if of_steps.size else 0.0

    def _with_advantages(self, rewards: Array) -> RolloutBatch:
        """Return the whole rollout as flat rows `[steps * envs, ...]`."""
        rollout = self.rollout
        discounts = self.algorithm.gamma * ~rollout.terminated
        trajectories = Trajectories(rewards, discounts, rollout.values, rollout.next_values, rollout.ends)
        returns = self.algorithm.compute_returns(trajectories)
        if not isinstance(returns, np.ndarray) or returns.shape != rewards.shape:
            found = getattr(returns, "shape", type(returns).__name__)
            raise SpecError(
                f"{self.algorithm.type}: compute_returns must give an array {rewards.shape}, got {found}."
            )
        returns = np.where(rollout.taken, returns, rollout.values)
        starts = {"episode_start": rollout.starts} if self.plan.has_memory else {}
        return RolloutBatch(
            obs=flat_rows(rollout.obs | starts),
            action=flat_rows(rollout.actions),
            log_prob=None if self._explorer else rollout.log_probs(self.actor),
            value=rollout.values.ravel(),
            advantage=(returns - rollout.values).ravel(),
            returns=returns.ravel(),
            weight=None,
            reward=rewards.ravel(),
            discount=discounts.ravel(),
        )

    def _learn(self, steps: RolloutBatch, transitions: Transitions) -> Metrics:
        has_agents = self.collector.envs.agents is not None
        if has_agents:
            selection = self._minibatches.draw_among(self.learning_rng, self.rollout.taken)
        else:
            selection = self._minibatches.draw(self.learning_rng).only(self.rollout.taken.ravel())
        limits, epochs = self.algorithm.epoch_limits(), self.algorithm.epochs
        total = len(selection.rows)
        # Limits are checked between epochs, so then no call may span two.
        between_checks = total // epochs if limits else total
        # With several agents the number of minibatches changes from one rollout to the next, and a call's may not.
        divided = (1 if limits else epochs) if has_agents else between_checks
        example = [*steps.obs.values(), *steps.action.values(), *[steps.returns] * _NUMBERS_OF_A_STEP]
        if transitions.next_obs:
            example += [*transitions.obs.values(), *transitions.next_obs.values()]
        at_once = updates_at_once(divided, selection.rows[0].size, example)

        history: list[Metrics] = []
        for start in range(0, total, between_checks):
            calls = range(start, start + between_checks, at_once)
            latest = [self._update(steps, transitions, selection.part(first, at_once)) for first in calls]
            history += latest
            if limits and self._is_past(limits, mean_metrics(latest)):
                break
        if POLICY not in self.frozen_statistics():
            first = {name: x[0] for name, x in self._observations(steps, selection.part(0, 1)).items()}
            self.state.follow_batch(first, self.learning_rng)
        return mean_metrics(history)

    def _observations(self, steps: RolloutBatch, selection: Selection) -> dict[str, Array]:
        return _take(steps.obs, selection.rows) | _take(flat_rows(self.rollout.memory), selection.sequences)

    def _next_observations(self, steps: RolloutBatch, selection: Selection) -> dict[str, Array]:
        rollout, rows = self.rollout, selection.rows
        reached = _take(flat_rows(rollout.next_obs), rows)
        if not self.plan.has_memory:
            return reached
        windows = with_final_observations(_take(steps.obs, rows), reached, rollout.ends.take(rows))
        return windows | _take(flat_rows(rollout.memory), selection.sequences)

    def _update(self, steps: RolloutBatch, transitions: Transitions, selection: Selection) -> Metrics:
        """Run the updates for some minibatches."""
        rows = selection.rows
        advantage = steps.advantage.take(rows)
        if self.algorithm.normalize_advantages:
            advantage = self._minibatches.standardize(advantage, selection.weights)
        batches = RolloutBatch(
            obs=self._observations(steps, selection),
            action=_take(steps.action, rows),
            log_prob=None if steps.log_prob is None else steps.log_prob.take(rows),
            value=steps.value.take(rows),
            advantage=advantage,
            returns=steps.returns.take(rows),
            weight=selection.weights,
            reward=steps.reward.take(rows),
            discount=steps.discount.take(rows),
            next_obs=functools.partial(self._next_observations, steps, selection),
        )
        logged, vectors = self.updater.run(batches, self.learning_rng, self.value_of)
        logged.pop(PRIORITY, None)
        self.actor.refresh(vectors)
        metrics = self.algorithm.summarize(logged, batches)
        return metrics | self.train_additions(functools.partial(_single_steps, transitions, selection))

    def _is_past(self, limits: Metrics, metrics: Metrics) -> bool:
        means = self.mean_over_workers({name: metrics[name] for name in limits})
        return any(means[name] > limit for name, limit in limits.items())

    def report(self) -> dict[str, float]:
        return super().report() | (self._explorer.report(self.moment()) if self._explorer else {})

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | ({"explorer": self._explorer.state()} if self._explorer else {})

    def restore(self, snapshot: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(snapshot, note)
        if self._explorer:
            self._explorer.restore(snapshot["explorer"])


def _take(columns: Arrays, rows: Array) -> dict[str, Array]:
    return {name: column.take(rows, axis=0) for name, column in columns.items()}


def _single_steps(transitions: Transitions, selection: Selection) -> Transitions:
    """Return the selected minibatches as `[updates, rows, ...]`, with each step of a sequence as a row."""
    rows = selection.rows.reshape(len(selection.rows), -1)
    obs, action, next_obs = (_take(columns, rows) for columns in transitions[:3])
    return Transitions(obs, action, next_obs, selection.weights.reshape(rows.shape))


def _explained_variance(returns: Array, advantages: Array) -> float:
    """Return the share of the returns' variance that the values explain."""
    variance = float(returns.var()) if returns.size else 0.0
    return 1 - float(advantages.var()) / variance if 0 < variance < np.inf else 0.0
