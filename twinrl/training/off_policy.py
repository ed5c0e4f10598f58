"""What DQN and SAC share: act, store, and learn from the replay."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.execution.learner import Arrays, Update
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.packing import grouped, members
from twinrl.core.ops import Array
from twinrl.envs import Environments
from twinrl.replay import Replay
from twinrl.training.algorithms import OffPolicy
from twinrl.training.batches import draw_layer_noise, updates_at_once
from twinrl.training.config import RunConfig
from twinrl.training.online import OnlineTrainer


class OffPolicyTrainer(OnlineTrainer):
    """A step is stored as its action's fields under `action/`, and the memory before it."""

    update: Update
    logged: tuple[str, ...]
    """The update's metrics that are reported."""
    rows_per_draw = 1

    def __init__(self, config: RunConfig, envs: Environments, model: Any, workers: Workers) -> None:
        if workers.size > 1:
            raise SpecError(f"{config.algorithm.type} trains in one process. Several workers can share ppo.")
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, OffPolicy)
        self._settings = settings = config.algorithm
        seen, fields = self.collector.seen, self.plan.actions.fields
        self._action_names = [f"action/{field.name}" for field in fields]
        actions = {
            f"action/{field.name}": np.zeros((envs.count, *field.shape), field.dtype) for field in fields
        }
        stacked = envs.stacking and "obs" in seen
        self.replay = Replay(
            settings.replay_size,
            seen,
            actions | self.collector.memory,
            gamma=settings.gamma,
            n_step=settings.n_step,
            alpha=settings.prioritized.alpha if settings.prioritized else 0.0,
            stacked={"obs": envs.stacking} if stacked and envs.stacking else None,
        )

    @abstractmethod
    def act(self) -> tuple[list[Array], Arrays]:
        """Each field of the next actions, and the model's outputs."""

    @abstractmethod
    def draw(self, count: int, beta: float) -> tuple[dict[str, Array], Array, Array]:
        """`count` minibatches for the update, less their weights; the importance weights; and the places."""

    def priorities(self, results: Arrays, batches: Arrays) -> Array:
        return results["error"]

    def iterate(self) -> None:
        settings, before = self._settings, self.steps
        observed, rewards, bonus = [], 0.0, 0.0
        # One call to the learner is due every `train_every` steps; logging need not wait that long.
        for _ in range(
            min(-(-(settings.train_every - before % settings.train_every) // settings.num_envs), 256)
        ):
            observed.append(self.collector.seen)
            gained, surprise = self._step()
            rewards, bonus = rewards + gained, bonus + surprise
        taken = self.steps - before
        self.tally.add(
            {"reward": rewards / taken} | ({"curiosity_bonus": bonus / taken} if self.curiosity else {}),
            self.steps,
        )
        if self.statistics:
            self.observe({name: np.concatenate([seen[name] for seen in observed]) for name in observed[0]})
        if self.steps >= settings.learning_starts:
            due = self.steps // settings.train_every - before // settings.train_every
            if due:
                self._learn(due * settings.updates)

    def _step(self) -> tuple[float, float]:
        """Take and store one step in each environment: the sums of their rewards and of their bonuses."""
        collector = self.collector
        seen, memory = collector.seen, collector.memory
        actions, outputs = self.act()
        step, following = collector.step(actions, outputs)
        taken = dict(zip(self._action_names, actions, strict=True))
        rewards, bonus = step.rewards, 0.0
        if self.curiosity:
            surprise = self.curiosity.bonus(
                self.curiosity.transitions(seen, members("action", taken), following)
            )
            rewards, bonus = rewards + surprise, float(surprise.sum())
        if self.rewards:
            self.rewards.update(rewards, step.terminated | step.truncated)
        self.replay.add(seen, taken | memory, rewards, step.terminated, step.truncated, following)
        if step.episodes:
            self.tally.add_episodes(step.episodes)
        self.steps += len(rewards)
        return sum(step.rewards.tolist()), bonus

    def _learn(self, updates: int) -> None:
        settings, prioritized = self._settings, self._settings.prioritized
        rows = 2 * settings.batch_size * self.rows_per_draw
        # Each draw by priority must see the priorities that the update before it gave.
        count = 1 if prioritized or updates == 1 else updates_at_once(updates, rows, self.collector.seen)
        for _ in range(updates // count):
            batches, importance, places = self.draw(count, self.now(prioritized.beta) if prioritized else 1.0)
            if "learn" in batches:
                counted = batches["learn"]
                batches["weight"] = (
                    counted * importance[..., None] / np.maximum(counted.sum((1, 2), keepdims=True), 1)
                )
            elif prioritized:
                batches["weight"] = importance / settings.batch_size
            if self.rewards:
                batches["reward"] = self.rewards.scale(batches["reward"])
            noise = draw_layer_noise(
                self.plan, self.learning_rng, count, batches["reward"][0].size, self.workers
            )
            batches |= grouped("inputs", noise)
            batches["coefficients"] = settings.optimizer.coefficients(
                self.now(settings.learning_rate), self.updates, count
            )
            results = self.learner.run(self.update, batches, self.actor.vectors)
            self.actor.refresh(results)
            self.tally.add(self.summarize(results, batches) | self._learn_curiosity(count), self.steps)
            if prioritized:
                self.replay.update_priorities(places, self.priorities(results, batches))
            self.updates += count

    def summarize(self, results: Arrays, batches: Arrays) -> dict[str, float]:
        return {name: sum(results[name].ravel().tolist()) / results[name].size for name in self.logged}

    def _learn_curiosity(self, count: int) -> dict[str, float]:
        if not self.curiosity:
            return {}
        drawn = self.replay.sample(self.learning_rng, (count, self._settings.batch_size))
        following = self.replay.successors(drawn.places)
        batches = self.curiosity.transitions(drawn.observation, members("action", drawn.step), following)
        rate = self.now(self.curiosity.settings.learning_rate)
        return self.curiosity.learn(batches, self.learning_rng, rate, self.updates)

    def state(self) -> dict[str, Any]:
        return super().state() | {"replay": self.replay.state()}

    def restore(self, state: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(state, note)
        self.replay.restore(state["replay"])
        self.replay.cut(self.fresh_rows)
