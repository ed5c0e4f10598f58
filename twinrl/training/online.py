"""What PPO, DQN and SAC share: the model, its learner, the environments, and the state of a run."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinrl import backends
from twinrl.core.errors import FormatError, InputError, RunError
from twinrl.core.execution.learner import Arrays
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.network import Network
from twinrl.core.learning.schedules import Schedule
from twinrl.envs import Environments, RewardNormalizer, evaluate
from twinrl.numpy_backend.ops import NUMPY_OPS
from twinrl.training.actor import Actor
from twinrl.training.building import make_learner
from twinrl.training.collector import Collector
from twinrl.training.config import RunConfig
from twinrl.training.curiosity import Curiosity, build_curiosity
from twinrl.training.footprint import is_out_of_memory
from twinrl.training.loop import Trainer
from twinrl.training.statistics import Statistics
from twinrl.training.tally import Tally


class OnlineTrainer(Trainer):
    """`envs` are this worker's share. Every worker holds the same weights and generators."""

    def __init__(self, config: RunConfig, envs: Environments, model: Any, workers: Workers) -> None:
        self.config, self.workers, self._model = config, workers, model
        settings, runtime = config.algorithm, backends.runtime(model)
        self.plan, self.label = runtime.plan, f"{settings.type} {config.env.name}"
        self.rows = workers.share(settings.num_envs, "algorithm.num_envs")
        self.collector = Collector(envs, self.plan, runtime.dtype)
        self.network = Network("model", {"model": runtime}, settings.optimizer, settings.max_grad_norm)
        curious = [build_curiosity(settings.curiosity, runtime, config.seed)] if settings.curiosity else []
        networks = [self.network, *self.further_networks(), *curious]
        self.learner = make_learner(networks, workers)
        self.actor, *rest = (
            Actor(n, self.learner, envs.count, config.act_on) for n in (self.network, *curious)
        )
        self._actors = [self.actor, *rest]
        self.curiosity: Curiosity | None = None
        if settings.curiosity:
            self.curiosity = Curiosity(settings.curiosity, curious[0], self.learner, rest[0])
        self.statistics = [each for network in networks if (each := Statistics(network, self.learner)).parts]
        self.rewards = (
            RewardNormalizer(settings.num_envs, settings.gamma) if settings.normalize_rewards else None
        )
        self.acting_rng, self.learning_rng = np.random.default_rng(config.seed).spawn(2)
        self.tally, self.updates = Tally(), 0
        self.fresh_rows: list[int] = []
        """The environments whose episodes `restore` could not replay."""

    def further_networks(self) -> list[Network]:
        """Those that the algorithm trains beside the model."""
        return []

    @abstractmethod
    def iterate(self) -> None:
        """Collect some steps and learn from them."""

    def advance(self) -> None:
        try:
            self.iterate()
        except (InputError, RunError) as error:
            if str(error).startswith("step "):
                raise
            step = self.collector.envs.steps * self.workers.size
            raise RunError(f"step {step:,}: {error}") from error.__cause__
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise RunError(f"step {self.steps:,}: out of memory: {cause}. Lower the batch_size.") from None

    def now(self, schedule: Schedule) -> float:
        return schedule.at(self.steps, self.config.steps)

    def observe(self, seen: Arrays) -> None:
        """Update the preprocessors' statistics with rows of observations."""
        for statistics in self.statistics:
            changed = statistics.update(seen)
            for actor in self._actors:
                actor.refresh(changed)

    def report(self) -> dict[str, float]:
        rate = self.now(self.config.algorithm.learning_rate)
        return self.tally.report() | {"updates": self.updates, "learning_rate": rate}

    def evaluate(self) -> dict[str, float]:
        settings = self.config.evaluation
        assert settings is not None
        if self.actor.in_numpy:
            model = backends.load(backends.REFERENCE_BACKEND).from_plan(
                self.plan, self._weights(), self.learner.ops.dtype
            )
            backends.runtime(model).metadata.update(backends.runtime(self._model).metadata)
        else:
            model = self.model()
        result = evaluate(model, self.config.env, **settings.model_dump(exclude={"every"}))
        return {"eval_return": result.mean_return, "eval_length": float(np.mean(result.lengths))}

    def model(self) -> Any:
        self.network.models["model"].set_weights(self._weights())
        return self._model

    def _weights(self) -> Arrays:
        return self.network.weights(NUMPY_OPS, self.learner.read(self.network.vectors))["model"]

    def state(self) -> dict[str, Any]:
        vectors = self.learner.read()
        for name, vector in vectors.items():
            if not np.isfinite(vector).all():
                raise RunError(
                    f"step {self.steps:,}: {name} holds a NaN or an infinity: training has diverged."
                )
        return {
            "vectors": vectors,
            "updates": self.updates,
            "generators": [rng.bit_generator.state for rng in (self.acting_rng, self.learning_rng)],
            "collector": self.collector.state(self.workers),
            "rewards": self.rewards and self.rewards.state(),
            "statistics": [each.state() for each in self.statistics],
            "tally": self.tally.state(),
        }

    def restore(self, state: Mapping[str, Any], note: Callable[[str], None]) -> None:
        shapes = [
            {name: x.shape for name, x in each.items()} for each in (state["vectors"], self.learner.read())
        ]
        same_envs = len(state["collector"]["lanes"]) == self.config.algorithm.num_envs
        if shapes[0] != shapes[1] or not same_envs or bool(self.rewards) != bool(state["rewards"]):
            raise FormatError(
                "the checkpoint does not fit the run's config: one of the two has been changed."
            )
        self.learner.write(state["vectors"])
        for actor in self._actors:
            actor.refresh(state["vectors"])
        self.updates = state["updates"]
        self.acting_rng.bit_generator.state, self.learning_rng.bit_generator.state = state["generators"]
        if self.rewards:
            self.rewards.restore(state["rewards"])
        if "statistics" in state:  # Runs of release 1.0 have only the rounded values, among the vectors.
            for statistics, saved in zip(self.statistics, state["statistics"], strict=True):
                statistics.restore(saved)
        self.tally.restore(state["tally"])
        self.fresh_rows = self.collector.restore(
            state["collector"], self.rows, self.steps // self.workers.size, note
        )
