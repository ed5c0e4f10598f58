"""What every run in environments has, whether it learns from rollouts or from a replay."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinrl import backends
from twinrl.core.errors import FormatError, InputError, RunError, StepError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.network import POLICY
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.execution.workers import Workers
from twinrl.core.graph.masks import EmptyMaskError
from twinrl.core.learning.batches import ReplayBatch
from twinrl.core.learning.schedules import Schedule
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.envs import Evaluation, evaluate
from twinrl.envs.agent_rows import AgentRows
from twinrl.envs.calls import MethodCall
from twinrl.envs.opening import evaluation_env
from twinrl.envs.stepping import EPISODES_KEY, EnvError, Environments
from twinrl.training.additions.addition import Experience, Transitions
from twinrl.training.additions.curiosity import Curiosity, plan_curiosity
from twinrl.training.additions.reward_scaling import RewardScaling
from twinrl.training.additions.value_scaling import ValueScaling
from twinrl.training.config.online import RunConfig
from twinrl.training.experience.actor import Actor
from twinrl.training.experience.agent_collector import AgentCollector
from twinrl.training.experience.collector import Collector
from twinrl.training.experience.exploration import Exploration, Explorer, Moment, Run
from twinrl.training.experience.self_play import Pool, SelfPlay
from twinrl.training.setup.footprint import is_out_of_memory
from twinrl.training.state import MISMATCH, TrainState
from twinrl.training.trainers.trainer import Trainer
from twinrl.training.value_scale import ValueScale

_BITS_OF_A_SEED = 64


class Sample(NamedTuple):
    """Some of a run's recent steps."""

    steps: int
    inputs: Arrays
    """What the model read in them."""
    rewards: tuple[float, ...]
    """The lowest and the highest of the environment's rewards in all recent steps. Empty if those are not kept."""
    replayed: ReplayBatch | None = None
    """The steps as one minibatch, if they come from a replay."""


class OnlineTrainer(Trainer):
    """`envs` are this worker's share. Every worker holds the same weights."""

    def __init__(self, config: RunConfig, envs: Environments, model: BuiltModel, workers: Workers) -> None:
        algorithm = config.algorithm
        added = (
            plan_curiosity(algorithm.curiosity, backends.runtime(model).plan) if algorithm.curiosity else {}
        )
        super().__init__(
            algorithm, TrainState(algorithm, model, config, workers, added), config.init, workers
        )
        self.config = config
        self.plan = self.state.plan
        self.label = f"{algorithm.type} {config.env.name}"
        self.rows = envs.count * workers.size
        """How many act together, over all workers: one for each agent of each environment."""
        self.own_envs = workers.share(self.rows, "algorithm.num_envs")
        reading = (self.plan, config.dtype, self.state.plans)
        self.collector = (
            AgentCollector(envs, *reading) if isinstance(envs, AgentRows) else Collector(envs, *reading)
        )
        self.actor = self.state.actor(POLICY, envs.count, config.act_on)
        if algorithm.curiosity:
            self.additions.append(Curiosity(algorithm, self.state, envs.count, config.act_on, workers))
        # These come last, so that they scale any bonus too.
        if algorithm.normalize_rewards == "auto":
            self.additions.append(
                ValueScaling(ValueScale(self.state, config.init), algorithm, self.rows, workers)
            )
        elif algorithm.normalize_rewards:
            self.additions.append(RewardScaling(algorithm, self.rows, workers))
        self.acting_rng, self.learning_rng = np.random.default_rng(config.seed).spawn(2)
        self._unshared_calls: list[MethodCall] = []
        self.restarted_envs: list[int] = []
        """The environments whose episodes `restore` could not replay."""
        self.evaluated: Evaluation | None = None
        """The result of the latest `evaluate`."""

    def start_explorer(self, exploration: Exploration) -> Explorer:
        """Return the explorer of this run, as the additions wrap it."""
        start: Callable[[Run], Explorer] = exploration.start
        for addition in self.additions:
            start = addition.wrap_exploration(start)
        with at("algorithm"):
            return start(self._run_with(self.actor))

    def _run_with(self, actor: Actor) -> Run:
        # With the rank above the seed's bits, no worker explores as the first worker of another run does.
        seed = self.config.seed + (self.workers.rank << _BITS_OF_A_SEED)
        return Run(self.plan, actor, self.collector.envs.count, seed, self.acting_rng, self.value_of)

    def open_pool(self, exploration: Exploration) -> None:
        """With self-play, seat the first opponents. They explore as the model does."""
        settings, collector, network = self.config.algorithm.self_play, self.collector, self.actor.network
        if not (isinstance(settings, SelfPlay) and isinstance(collector, AgentCollector)):
            return

        def player_with(weights: Arrays) -> Explorer:
            actor = Actor(network, self.state.engine, self.rows, "numpy")
            actor.refresh(weights)
            return exploration.start(self._run_with(actor))

        games = self.config.algorithm.num_envs
        present_weights = functools.partial(self.state.engine.read, network.weight_names)
        collector.pool = Pool(settings, games, self.acting_rng, present_weights, player_with)
        collector.pool.seat(np.ones(games, bool), steps=0)

    def steps_in(self, taken: Array) -> int:
        """Return the environments' steps that gave the flags `taken [..., rows]`. One may move several agents."""
        agents = self.collector.envs.agents
        return int(np.count_nonzero(taken)) if agents is None else taken.size // len(agents.names)

    def moment(self, at_random: bool = False) -> Moment:
        """Return what an explorer acts on now."""
        envs = self.collector.envs
        return Moment(self.collector.inputs(), envs.starts, envs.steps_per_copy, at_random)

    def begin(self) -> None:
        """Not even the first actions are chosen from observations in their own units."""
        first_rows = {name: self.workers.join_rows(x) for name, x in self.collector.obs.items()}
        self.state.preview(first_rows, self.frozen_statistics())

    @abstractmethod
    def iterate(self) -> None:
        """Collect some steps and learn from them."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, steps: int) -> Sample | None:
        """Return about so many recent `steps` of this worker, and change nothing. None if it holds none."""

    def advance(self) -> None:
        try:
            self.iterate()
        except StepError:
            raise
        except EmptyMaskError as error:
            failure = EnvError(f"step {self.collector.envs.steps * self.workers.size:,}: {error}")
            self.collector.give_up(failure)
            raise failure from None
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

    def with_additions(self, experience: Experience) -> Experience:
        """Return fresh experience as it is to be stored."""
        for addition in self.additions:
            experience = addition.collect(experience)
        return experience

    def before_learning(self) -> float:
        """Get the additions ready for some updates. Return the factor by which the model's values have changed."""
        return math.prod(addition.before_learning() for addition in self.additions)

    def scaled(self, rewards: Array) -> Array:
        """Return stored rewards as an update is to get them."""
        for addition in self.additions:
            rewards = addition.scale(rewards)
        return rewards

    def train_additions(self, draw: Callable[[], Transitions]) -> dict[str, float]:
        """Let the additions learn after some updates, and return their metrics. `draw` is as in `Addition.learn`."""
        metrics: dict[str, float] = {}
        for addition in self.additions:
            metrics |= addition.learn(draw, self.learning_rng, self.value_of)
        return metrics

    def report(self) -> dict[str, float]:
        learning_rate = self.value_of(self.config.algorithm.learning_rate)
        return super().report() | {"updates": self.state.updates, "learning_rate": learning_rate}

    def evaluate(self) -> dict[str, float]:
        assert self.config.evaluation is not None
        model = self.state.numpy_model() if self.actor.in_numpy else self.state.model()
        self.evaluated = result = evaluate(
            model, evaluation_env(self.config.env), **self.config.evaluation.model_dump(exclude={"every"})
        )
        own = {f"eval_{name}": value for name, value in result.metrics.items()}
        own |= {f"eval_return/{name}": float(np.mean(x)) for name, x in result.returns_by_agent.items()}
        if result.win_rate is not None and result.loss_rate is not None:
            own |= {"eval_win_rate": result.win_rate, "eval_loss_rate": result.loss_rate}
        if result.unfinished:
            own["eval_unfinished"] = result.unfinished
        return {"eval_return": result.mean_return, "eval_length": float(np.mean(result.lengths))} | own

    def call_envs(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        call = MethodCall.of(name, arguments, keywords, self.collector.envs.steps_per_copy)
        results = self.collector.call(call)
        self._unshared_calls.append(call)
        return results

    def share_calls(self) -> None:
        first_workers_calls = self.workers.exchange_values(self._unshared_calls)[0]
        self._unshared_calls = []
        if self.workers.rank > 0:
            for call in first_workers_calls:
                self.collector.call(MethodCall(*call))

    def state_of_generators(self) -> list[Any]:
        return [rng.bit_generator.state for rng in (self.acting_rng, self.learning_rng)]

    def restore_generators(self, states: list[Any]) -> None:
        self.acting_rng.bit_generator.state, self.learning_rng.bit_generator.state = states

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "generators": self.state_of_generators(),
            "collector": self.collector.state(self.workers),
        }

    def restore(self, snapshot: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().restore(snapshot, note)
        if len(snapshot["collector"][EPISODES_KEY]) != self.config.algorithm.num_envs:
            raise FormatError(MISMATCH)
        self.restore_generators(snapshot["generators"])
        own_steps = self.steps // self.workers.size
        self.restarted_envs = self.collector.restore(snapshot["collector"], self.own_envs, own_steps, note)
