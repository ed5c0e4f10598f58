"""Learn from a replay: act, store the step, and now and then learn from steps drawn at random."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import PRIORITY
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.batches import ReplayBatch, SequenceBatch
from twinrl.core.learning.packing import members
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.envs.stepping import BatchOfEnvs
from twinrl.replay import Replay
from twinrl.training import warm_start
from twinrl.training.algorithm import ReplayAlgorithm, ReplayWindow
from twinrl.training.chunking import updates_at_once
from twinrl.training.config import RunConfig
from twinrl.training.exploration import Moment, Run
from twinrl.training.online import OnlineTrainer

_MOST_STEPS_AT_ONCE = 256
"""With a large `train_every`, the loop still gets its turn to log after this many steps of each environment."""
_WORST_ERROR_SHARE = 0.9
"""A sequence's priority is mostly its worst error, which a mean would wash out (Kapturowski et al., 2019)."""


class ReplayTrainer(OnlineTrainer):
    def __init__(self, config: RunConfig, envs: BatchOfEnvs, model: BuiltModel, workers: Workers) -> None:
        if workers.size > 1:
            raise SpecError(
                f"{config.algorithm.type} trains in one process. "
                "Only ppo and other rollout algorithms take several workers."
            )
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, ReplayAlgorithm)
        self.algorithm = algorithm = config.algorithm
        run = Run(
            self.plan,
            self.actor,
            algorithm.num_envs,
            config.seed,
            self.acting_rng,
            self.value_of,
            self.state.is_warm_start,
        )
        with at("algorithm"):
            self.explorer = algorithm.explore(self.plan).start(run)
        self._window = algorithm.replay_window() if self.plan.has_memory else None
        self._rows_per_draw = sum(self._window) + algorithm.n_step if self._window else 1
        self._steps_at_once = self._steps_per_env(algorithm.train_every) * algorithm.num_envs
        self._copy_targets_every = algorithm.copy_targets_every()

        fields = self.plan.actions.fields
        actions = {
            f"action/{field.name}": np.zeros((envs.count, *field.shape), field.dtype) for field in fields
        }
        self._action_names = list(actions)
        self.replay = Replay(
            algorithm.replay_size,
            self.collector.obs,
            actions | self.collector.memory,
            gamma=algorithm.gamma,
            n_step=algorithm.n_step,
            alpha=algorithm.prioritized.alpha if algorithm.prioritized else 0.0,
            stacked={"obs": envs.stacking} if envs.stacking and "obs" in self.collector.obs else None,
        )

    def planned_updates(self) -> int:
        return self.config.steps // self.algorithm.train_every * self.algorithm.updates

    def iterate(self) -> None:
        algorithm = self.algorithm
        before = self.steps
        steps_until_update = algorithm.train_every - before % algorithm.train_every
        self._collect(self._steps_per_env(steps_until_update))

        rounds_due = self.steps // algorithm.train_every - before // algorithm.train_every
        if rounds_due and self.steps >= algorithm.learning_starts:
            self._learn(rounds_due * algorithm.updates)
        every = self._copy_targets_every
        if every and self.steps // every > before // every:
            self.state.copy_to_targets()

    def _steps_per_env(self, steps: int) -> int:
        return min(math.ceil(steps / self.algorithm.num_envs), _MOST_STEPS_AT_ONCE)

    def _collect(self, steps_per_env: int) -> None:
        observed = []
        total_reward = 0.0
        total_bonus = 0.0
        before = self.steps
        for _ in range(steps_per_env):
            obs, reward, bonus = self._step()
            observed.append(obs)
            total_reward += reward
            total_bonus += bonus

        steps = self.steps - before
        if not steps:  # A vector environment has only reset.
            return
        metrics = {"reward": total_reward / steps}
        if self.curiosity:
            metrics["curiosity_bonus"] = total_bonus / steps
        self.tally.add(metrics, self.steps, weight=steps / self._steps_at_once)
        if self.state.statistics:
            self.observe({name: np.concatenate([obs[name] for obs in observed]) for name in observed[0]})

    def _moment(self) -> Moment:
        at_random = self.steps < self.algorithm.learning_starts and not self.state.is_warm_start
        envs = self.collector.envs
        return Moment(self.collector.inputs(), envs.starts, envs.steps_per_copy, at_random)

    def _step(self) -> tuple[Arrays, float, float]:
        """Take and store one step in each environment. Return what was acted on, and the summed rewards and bonuses."""
        obs = self.collector.obs
        memory = self.collector.memory
        moment = self._moment()
        is_learning = self.steps >= self.algorithm.learning_starts
        if is_learning and warm_start.tries_another_action(
            self.state.policy.hold, self.state.updates, self.acting_rng
        ):
            moment = moment._replace(at_random=True)
        actions, outputs = self.explorer.act(moment)
        step, next_obs = self.collector.step(actions, outputs)
        action = dict(zip(self._action_names, actions, strict=True))

        rewards = step.rewards
        total_bonus = 0.0
        if self.curiosity:
            bonus = self.curiosity.bonus(self.curiosity.transitions(obs, members("action", action), next_obs))
            if step.taken is not None:
                bonus = bonus * step.taken
            rewards = rewards + bonus
            total_bonus = float(bonus.sum())
        if self.reward_normalizer:
            self.reward_normalizer.update(rewards, step.terminated | step.truncated, step.taken)

        self.replay.add(obs, action | memory, rewards, step.terminated, step.truncated, next_obs, step.taken)
        if step.episodes:
            self.tally.add_episodes(step.episodes, step.episode_metrics)
        if step.taken is not None:
            obs = {name: rows[step.taken] for name, rows in obs.items()}
        self.steps += len(next(iter(obs.values())))
        return obs, sum(step.rewards.tolist()), total_bonus

    def _learn(self, updates: int) -> None:
        algorithm = self.algorithm
        at_once = 1  # Each draw by priority must see the priorities that the update before it gave.
        if updates > 1 and not algorithm.prioritized:
            observations = 2 * algorithm.batch_size * self._rows_per_draw
            at_once = updates_at_once(updates, observations, self.collector.obs.values())

        for _ in range(updates // at_once):
            batches, indices = self.draw(at_once)
            logged, vectors = self.updater.run(batches, self.learning_rng, self.value_of)
            self.actor.refresh(vectors)
            errors = logged.pop(PRIORITY, None)
            self.tally.add(algorithm.summarize(logged, batches) | self._learn_curiosity(at_once), self.steps)
            if algorithm.prioritized:
                self.replay.update_priorities(indices, self._priorities(errors, batches))

    def draw(self, count: int) -> tuple[ReplayBatch | SequenceBatch, Array]:
        """Return `count` minibatches, and their indices in the replay."""
        prioritized = self.algorithm.prioritized
        shape = (count, self.algorithm.batch_size)
        beta = self.value_of(prioritized.beta) if prioritized else 1.0
        if self._window:
            return self._draw_sequences(self._window, shape, beta)
        drawn = self.replay.sample(self.learning_rng, shape, beta)
        batches = ReplayBatch(
            obs=drawn.obs,
            action=members("action", drawn.step),
            reward=self._scaled(drawn.reward),
            discount=drawn.discount,
            next_obs=drawn.next_obs,
            weight=drawn.weight / self.algorithm.batch_size if prioritized else None,
        )
        return batches, drawn.indices

    def _draw_sequences(
        self, window: ReplayWindow, shape: tuple[int, int], beta: float
    ) -> tuple[SequenceBatch, Array]:
        drawn = self.replay.sample_sequences(
            self.learning_rng, shape, window.length, window.burn_in, beta, self.collector.memory
        )
        first_rows = np.arange(self.algorithm.batch_size)[:, None] * self._rows_per_draw
        learned_steps = np.maximum(drawn.learn.sum((1, 2), keepdims=True), 1)
        batches = SequenceBatch(
            obs=drawn.obs | drawn.first | {"episode_start": drawn.episode_start},
            action=members("action", drawn.step),
            reward=self._scaled(drawn.reward),
            discount=drawn.discount,
            next_row=first_rows + drawn.bootstrap,
            learn=drawn.learn,
            weight=drawn.learn * drawn.weight[..., None] / learned_steps,
        )
        return batches, drawn.indices

    def _scaled(self, rewards: Array) -> Array:
        return self.reward_normalizer.scale(rewards) if self.reward_normalizer else rewards

    def _priorities(self, errors: Array | None, batches: ReplayBatch | SequenceBatch) -> Array:
        if errors is None:
            raise SpecError(
                f"algorithm.prioritized: the update of {self.algorithm.type} gives no priorities. "
                "Call learner.prioritize in it."
            )
        if isinstance(batches, ReplayBatch):
            return errors
        sizes = np.abs(errors)
        mean = sizes.sum(-1) / np.maximum(batches.learn.sum(-1), 1)
        priorities: Array = _WORST_ERROR_SHARE * sizes.max(-1) + (1 - _WORST_ERROR_SHARE) * mean
        return priorities

    def _learn_curiosity(self, count: int) -> dict[str, float]:
        if not self.curiosity:
            return {}
        drawn = self.replay.sample(self.learning_rng, (count, self.algorithm.batch_size))
        next_obs = self.replay.next_obs_of(drawn.indices)
        batches = self.curiosity.transitions(drawn.obs, members("action", drawn.step), next_obs)
        return self.curiosity.learn(batches, self.learning_rng, self.value_of)

    def report(self) -> dict[str, float]:
        return super().report() | self.explorer.report(self._moment())

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"replay": self.replay.state(), "explorer": self.explorer.state()}

    def restore(self, snapshot: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(snapshot, note)
        self.replay.restore(snapshot["replay"])
        self.explorer.restore(snapshot["explorer"])
        self.replay.cut(self.restarted_envs)
