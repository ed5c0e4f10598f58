"""What every run in environments has, whether it learns from rollouts or from a replay."""

import functools
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, InputError, RunError, StepError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.network import Network
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.schedules import Schedule
from twinrl.envs import RewardNormalizer, evaluate
from twinrl.envs.calls import MethodCall
from twinrl.envs.opening import evaluation_env
from twinrl.envs.stepping import EPISODES_KEY, BatchOfEnvs
from twinrl.training import curiosity
from twinrl.training.actor import Actor
from twinrl.training.collector import Collector
from twinrl.training.config import RunConfig
from twinrl.training.footprint import is_out_of_memory
from twinrl.training.state import MISMATCH, TrainState
from twinrl.training.trainer import Trainer
from twinrl.training.tuned import has_tuned_settings


class OnlineTrainer(Trainer):
    """`envs` are this worker's share. Every worker holds the same weights and generators."""

    def __init__(self, config: RunConfig, envs: BatchOfEnvs, model: BuiltModel, workers: Workers) -> None:
        algorithm = config.algorithm
        super().__init__(TrainState(algorithm, model, config, workers), workers)
        self.config = config
        self.plan = self.state.plan
        self.label = f"{algorithm.type} {config.env.name}"
        self.own_envs = workers.share(algorithm.num_envs, "algorithm.num_envs")
        self.collector = Collector(envs, self.plan, config.dtype)
        self.actor = Actor(self.state.policy, self.state.engine, envs.count, config.act_on)
        self.updater = self.state.updater(algorithm.update, self.actor.vector_names)
        self.curiosity = self._curiosity(envs.count)
        self.reward_normalizer = None
        if algorithm.normalize_rewards:
            self.reward_normalizer = RewardNormalizer(algorithm.num_envs, algorithm.gamma)
        self.acting_rng, self.learning_rng = np.random.default_rng(config.seed).spawn(2)
        self._unshared_calls: list[MethodCall] = []
        self.restarted_envs: list[int] = []
        """The environments whose episodes `restore` could not replay."""

    def _curiosity(self, rows: int) -> curiosity.Curiosity | None:
        config = self.config.algorithm.curiosity
        if config is None:
            return None
        network = self.state.networks[curiosity.NETWORK]
        assert isinstance(network, Network)
        actor = Actor(network, self.state.engine, rows, self.config.act_on)
        updater = self.state.updater(functools.partial(curiosity.update, config), actor.vector_names)
        return curiosity.Curiosity(config, network, actor, updater)

    @abstractmethod
    def iterate(self) -> None:
        """Collect some steps and learn from them."""

    def advance(self) -> None:
        try:
            self.iterate()
        except StepError:
            raise
        except (InputError, RunError) as error:
            step = self.collector.envs.steps * self.workers.size
            raise StepError(f"step {step:,}: {error}") from error.__cause__
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise StepError(f"step {self.steps:,}: out of memory: {cause}. Lower the batch_size.") from None

    def value_of(self, schedule: Schedule) -> float:
        """Return a schedule's value at the present step."""
        return schedule.at(self.steps, self.config.steps)

    def observe(self, obs: Arrays) -> None:
        """Update the preprocessors' statistics with rows of observations."""
        self._refresh_actors(self.state.observe(obs))

    def _refresh_actors(self, vectors: Arrays) -> None:
        self.actor.refresh(vectors)
        if self.curiosity:
            self.curiosity.actor.refresh(vectors)

    def report(self) -> dict[str, float]:
        learning_rate = self.value_of(self.config.algorithm.learning_rate)
        return super().report() | {"updates": self.state.updates, "learning_rate": learning_rate}

    def evaluate(self) -> dict[str, float]:
        assert self.config.evaluation is not None
        model = self.state.numpy_model() if self.actor.in_numpy else self.state.model()
        result = evaluate(
            model, evaluation_env(self.config.env), **self.config.evaluation.model_dump(exclude={"every"})
        )
        own = {f"eval_{name}": value for name, value in result.metrics.items()}
        return {"eval_return": result.mean_return, "eval_length": float(np.mean(result.lengths))} | own

    def hints(self) -> list[str]:
        if self.config.tuned or not has_tuned_settings(self.config.algorithm):
            return super().hints()
        return [
            "Tuned settings often learn better than the defaults: add --tuned, or tuned: true.",
            *super().hints(),
        ]

    def call_envs(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        call = MethodCall.of(name, arguments, keywords, self.collector.envs.steps_per_copy)
        results = self.collector.call(call)
        self._unshared_calls.append(call)
        return results

    def share_calls(self) -> None:
        first_workers_calls = self.workers.exchange(json.dumps(self._unshared_calls).encode())[0]
        self._unshared_calls = []
        if self.workers.rank > 0:
            for call in json.loads(first_workers_calls):
                self.collector.call(MethodCall(*call))

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "generators": [rng.bit_generator.state for rng in (self.acting_rng, self.learning_rng)],
            "collector": self.collector.state(self.workers),
            "rewards": self.reward_normalizer and self.reward_normalizer.state(),
        }

    def restore(self, snapshot: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(snapshot, note)
        same_envs = len(snapshot["collector"][EPISODES_KEY]) == self.config.algorithm.num_envs
        if not same_envs or bool(self.reward_normalizer) != bool(snapshot["rewards"]):
            raise FormatError(MISMATCH)
        self._refresh_actors(snapshot["vectors"])
        self.acting_rng.bit_generator.state, self.learning_rng.bit_generator.state = snapshot["generators"]
        if self.reward_normalizer:
            self.reward_normalizer.restore(snapshot["rewards"])
        own_steps = self.steps // self.workers.size
        self.restarted_envs = self.collector.restore(snapshot["collector"], self.own_envs, own_steps, note)
