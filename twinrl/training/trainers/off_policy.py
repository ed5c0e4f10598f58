"""Learn from a replay: act, store the step, and now and then learn from steps drawn at random."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import PRIORITY
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.packing import members
from twinrl.core.model.inputs import OUTPUT_ROWS
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.envs.stepping import Environments
from twinrl.replay import Replay
from twinrl.replay.hindsight import Hindsight, HindsightReplay
from twinrl.replay.regrouping import Regrouping
from twinrl.training.additions.addition import Experience, Transitions
from twinrl.training.algorithm import ReplayAlgorithm
from twinrl.training.config.online import RunConfig
from twinrl.training.experience.exploration import Moment
from twinrl.training.experience.minibatches import updates_at_once
from twinrl.training.experience.windows import window_batches, window_priorities
from twinrl.training.runs.checkpoints import states_of_other_workers
from twinrl.training.trainers.online import OnlineTrainer, Sample

_MOST_STEPS_AT_ONCE = 256
"""With a large `train_every`, the loop still gets its turn to log after this many steps of each environment."""


class _Stretch(NamedTuple):
    """What a worker has to report of some steps."""

    totals: dict[str, float]
    episodes: list[Any]
    episode_metrics: list[dict[str, float]]


class ReplayTrainer(OnlineTrainer):
    """Each worker keeps its own environments' steps, and draws its share of a minibatch with its own generator."""

    def __init__(self, config: RunConfig, envs: Environments, model: BuiltModel, workers: Workers) -> None:
        super().__init__(config, envs, model, workers)
        assert isinstance(config.algorithm, ReplayAlgorithm)
        self.algorithm = algorithm = config.algorithm
        own_rows = workers.share(algorithm.batch_size, "algorithm.batch_size")
        self._batch_size = own_rows.stop - own_rows.start
        self._set_generators_apart()
        with at("algorithm"):
            exploration = algorithm.explore(self.plan)
        self.explorer = self.start_explorer(exploration)
        self.open_pool(exploration)
        self.updater = self.make_updater(algorithm.update, self.actor.vector_names)
        window = algorithm.burn_in + algorithm.sequence_length + algorithm.n_step
        self._rows_per_draw = window if self.plan.has_memory else 1
        self._steps_at_once = self._steps_per_env(algorithm.train_every) * algorithm.num_envs
        self._copy_targets_every = algorithm.copy_targets_every()

        fields = self.plan.actions.fields
        actions = {
            f"action/{field.name}": np.zeros((envs.count, *field.shape), field.dtype) for field in fields
        }
        self._action_names = list(actions)
        self._all_taken = np.ones(envs.count, bool)
        make_replay: Callable[..., Replay] = Replay
        if envs.goals and isinstance(algorithm.hindsight, Hindsight):
            make_replay = functools.partial(HindsightReplay, algorithm.hindsight, envs.goals, workers=workers)
        self.replay = make_replay(
            math.ceil(algorithm.replay_size / workers.size),
            self.collector.obs,
            actions | self.collector.memory,
            gamma=algorithm.gamma,
            n_step=algorithm.n_step,
            alpha=algorithm.prioritized.alpha if algorithm.prioritized else 0.0,
            stacked={"obs": envs.stacking} if envs.stacking and "obs" in self.collector.obs else None,
        )

    def _set_generators_apart(self) -> None:
        """Give this worker random streams of its own. Until now, its generators equal the first worker's."""
        if self.workers.rank == 0:
            return
        for rng in (self.acting_rng, self.learning_rng):
            assert isinstance(rng.bit_generator, np.random.PCG64)
            rng.bit_generator.state = rng.bit_generator.jumped(self.workers.rank).state

    def iterate(self) -> None:
        algorithm = self.algorithm
        before = self.steps
        steps_until_update = algorithm.train_every - before % algorithm.train_every
        self._collect(self._steps_per_env(steps_until_update))

        rounds_due = self.steps // algorithm.train_every - before // algorithm.train_every
        is_due = rounds_due and self.steps >= algorithm.learning_starts
        if is_due and all(self.workers.exchange_values(len(self.replay))):
            self._learn(rounds_due * algorithm.updates)
        every = self._copy_targets_every
        if every and self.steps // every > before // every:
            self.state.copy_to_targets()

    def _steps_per_env(self, steps: int) -> int:
        return min(math.ceil(steps / self.algorithm.num_envs), _MOST_STEPS_AT_ONCE)

    def _collect(self, steps_per_env: int) -> None:
        """Step the environments. Then add all workers' steps to the metrics, and to the observations' statistics."""
        stretch = _Stretch(defaultdict(float), [], [])
        observed, taken_by_step = zip(*[self._step(stretch) for _ in range(steps_per_env)], strict=True)
        taken = np.array(taken_by_step)  # [steps_per_env, all workers' rows]
        steps = int(np.count_nonzero(taken))
        self._log_stretch(stretch, steps)
        if steps and self.state.statistics:
            own_obs = {name: np.array([obs[name] for obs in observed]) for name in observed[0]}
            self.observe({name: self.workers.join_rows(x, axis=1)[taken] for name, x in own_obs.items()})

    def _log_stretch(self, own: _Stretch, steps: int) -> None:
        """Log every worker's finished episodes, and each metric's mean over the `steps` that they all took."""
        stretches = [_Stretch(*each) for each in self.workers.exchange_values(own)]
        for stretch in stretches:
            if stretch.episodes:
                self.tally.add_episodes(stretch.episodes, stretch.episode_metrics)
        if not steps:  # A vector environment has only reset, or every agent still waits.
            return
        means = {name: sum(each.totals[name] for each in stretches) / steps for name in own.totals}
        self.tally.add(means, self.steps, weight=steps / self._steps_at_once)

    def _moment(self) -> Moment:
        return self.moment(at_random=self.steps < self.algorithm.learning_starts)

    def _step(self, stretch: _Stretch) -> tuple[Arrays, Array]:
        """Take and store one step in each environment, and add it to `stretch`.

        Returns:
            What this worker acted on, and which of all workers' rows took a step.
        """
        obs = self.collector.obs
        memory = self.collector.memory
        actions, outputs = self.collector.standing(*self.explorer.act(self._moment()))
        before = self.collector.envs.observations
        step, next_obs = self.collector.step(actions, outputs)
        at_goal = self.replay.review(before, step)
        action = dict(zip(self._action_names, actions, strict=True))

        rewards = step.rewards
        taken = self._all_taken if step.taken is None else step.taken
        stretch.totals["reward"] += sum(rewards.tolist())
        if self.additions:
            transitions = Transitions(obs, members("action", action), next_obs)
            ends = step.terminated | step.truncated
            experience = self.with_additions(
                Experience(transitions, rewards, ends, step.terminated, taken, {}, at_goal=at_goal)
            )
            rewards = experience.rewards
            if experience.change_of_units != 1:
                self.replay.multiply_rewards(experience.change_of_units)
            for name, values in experience.metrics.items():
                stretch.totals[name] += float(values[taken].sum())

        self.replay.add(obs, action | memory, rewards, step.terminated, step.truncated, next_obs, step.taken)
        stretch.episodes.extend(step.episodes)
        stretch.episode_metrics.extend(step.episode_metrics)
        taken = self.workers.join_rows(taken)
        self.steps += self.steps_in(taken)
        return self.replay.as_replayed(obs, next_obs), taken

    def _learn(self, updates: int) -> None:
        algorithm = self.algorithm
        self.before_learning()
        at_once = 1  # Each draw by priority must see the priorities that the update before it gave.
        if updates > 1 and not algorithm.prioritized:
            observations = 2 * algorithm.batch_size * self._rows_per_draw
            at_once = updates_at_once(updates, observations, self.collector.obs.values())

        for _ in range(updates // at_once):
            batches, indices = self.draw(at_once)
            logged, vectors = self.updater.run(batches, self.learning_rng, self.value_of)
            self.actor.refresh(vectors)
            errors = logged.pop(PRIORITY, None)
            if errors is not None and self.plan.has_memory and algorithm.prioritized:
                errors = window_priorities(errors, np.asarray(batches.weight))
            metrics = algorithm.summarize(logged, batches)
            metrics |= self.train_additions(lambda: self._draw_transitions(at_once))
            self.tally.add(self.mean_over_workers(metrics), self.steps)
            if algorithm.prioritized:
                self._prioritize(indices, errors)

    def draw(self, count: int) -> tuple[ReplayBatch, Array]:
        """Return this worker's share of `count` minibatches, and their indices in the replay."""
        batches, indices = self._draw(self.learning_rng, (count, self._batch_size))
        if (prioritized := self.algorithm.prioritized) and self.workers.size > 1:
            # An importance weight is relative to the least likely step of the whole minibatch.
            chances = self.workers.gather(np.array(self.replay.least_chance(indices)))
            factor = (chances.min() / chances[self.workers.rank]) ** self.value_of(prioritized.beta)
            batches = batches._replace(weight=batches.weight * factor)
        return batches, indices

    def sample(self, rng: np.random.Generator, steps: int) -> Sample | None:
        if not len(self.replay):
            return None
        batches, _ = self._draw(rng, (1, max(steps // self._rows_per_draw, 1)))
        batch = ReplayBatch._make(_first(field) for field in batches)
        # With curiosity, the stored rewards hold its bonus too.
        rewards = () if self.algorithm.curiosity else self.replay.reward_range()
        # With memory, `next_obs` hold the whole windows.
        inputs = batch.next_obs if self.plan.has_memory else batch.obs
        inputs = {name: x for name, x in inputs.items() if name != OUTPUT_ROWS}
        return Sample(min(steps, len(self.replay)), inputs, rewards, batch)

    def _draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> tuple[ReplayBatch, Array]:
        prioritized = self.algorithm.prioritized
        beta = self.value_of(prioritized.beta) if prioritized else 1.0
        if self.plan.has_memory:
            length, burn_in = self.algorithm.sequence_length, self.algorithm.burn_in
            windows = self.replay.sample_sequences(rng, shape, length, burn_in, beta, self.collector.memory)
            windows = windows._replace(reward=self.scaled(windows.reward))
            return window_batches(windows, burn_in, length), windows.indices
        drawn = self.replay.sample(rng, shape, beta)
        batches = ReplayBatch(
            obs=drawn.obs,
            action=members("action", drawn.step),
            reward=self.scaled(drawn.reward),
            discount=drawn.discount,
            next_obs=drawn.next_obs,
            weight=drawn.weight / self._batch_size if prioritized else None,
        )
        return batches, drawn.indices

    def _draw_transitions(self, count: int) -> Transitions:
        """Return `count` further minibatches, of single steps whatever `n_step` is."""
        drawn = self.replay.sample(self.learning_rng, (count, self._batch_size))
        obs, next_obs = self.replay.obs_of(drawn.indices), self.replay.next_obs_of(drawn.indices)
        return Transitions(obs, members("action", drawn.step), next_obs)

    def _prioritize(self, indices: Array, errors: Array | None) -> None:
        if errors is None:
            raise SpecError(
                f"algorithm.prioritized: the update of {self.algorithm.type} gives no priorities. "
                "Call learner.prioritize in it."
            )
        self.replay.update_priorities(indices, errors)

    def report(self) -> dict[str, float]:
        return super().report() | self.explorer.report(self._moment())

    def snapshot(self) -> dict[str, Any]:
        own = {"replay": self.replay.state(), "explorer": self.explorer.state()}
        others = states_of_other_workers(self.workers, own | {"generators": self.state_of_generators()})
        return super().snapshot() | own | {"other_workers": others}

    def restore(self, snapshot: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(snapshot, note)
        shares = [snapshot, *snapshot["other_workers"]]
        if len(shares) == self.workers.size:
            own = shares[self.workers.rank]
            self.restore_generators(own["generators"])
            self.replay.restore(own["replay"])
            self.explorer.restore(own["explorer"])
        else:
            self._set_generators_apart()
            picked = Regrouping(self.rows // len(shares), self.own_envs)
            self.replay.restore(self.replay.regrouped([share["replay"] for share in shares], picked))
            carried = [share["explorer"] for share in shares]
            self.explorer.restore(
                {name: picked.rows([each[name] for each in carried]) for name in carried[0]}
            )
        self.replay.cut(self.restarted_envs)


def _first(field: Any) -> Any:
    """Return a field of several minibatches as that of the first."""
    if isinstance(field, Mapping):
        return {name: x[0] for name, x in field.items()}
    return None if field is None else field[0]
