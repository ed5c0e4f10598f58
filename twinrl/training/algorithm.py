"""What every algorithm is: its options, its model, its networks and its update.

A trainer supplies everything else. There is one for each kind of experience: `on_policy.py` collects rollouts,
and `off_policy.py` keeps a replay.
"""

import importlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.errors import SpecError
from twinrl.core.execution.engine import Arrays
from twinrl.core.execution.learner import Learner
from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import Encoder, EncoderSpec
from twinrl.core.graph.head import Head
from twinrl.core.learning.batches import Batch
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.schedules import Schedule, Scheduled, ScheduledFraction, constant
from twinrl.core.model.plan import Plan
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.options import Count, Fraction, NonNegative, Number, Options, Positive, Size, Sizes
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by
from twinrl.training.exploration import Exploration, SampleFromPolicy

Rate = Annotated[Number, Field(gt=0, le=1)]
Repeats = Annotated[Size, Field(le=1_000_000)]
NumEnvs = Annotated[Size, Field(le=100_000)]
BatchSize = Annotated[Size, Field(le=10_000_000)]
NStep = Annotated[Size, Field(le=1000)]
Epochs = Annotated[Size, Field(le=1000)]
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)
"""Annotates optional settings, so that `true` gives their defaults and `false` none."""
NetworkSpec: TypeAlias = float | Mapping[str, Plan]
"""A network beside the model: the start of a scalar that learns, or the plans of models that learn together."""

ALGORITHMS: Registry["Algorithm"] = Registry("algorithm")
LONGEST_DEFAULT_SEQUENCE = 16
"""A rollout's `sequence_length`, when it is left out, is the largest divisor of `rollout_steps` up to this."""


class CuriosityConfig(Options):
    """A bonus for surprise (Pathak et al., 2017). `hidden` is that of the forward and inverse models."""

    eta: NonNegative = 0.1
    beta: Fraction = 0.2
    encoder: EncoderSpec | None = None
    hidden: Sizes = (128,)
    activation: Activation = "relu"
    learning_rate: Scheduled = constant(1e-3)
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None


class Algorithm(Piece):
    """The `algorithm` of a run's config. Its fields are its options."""

    registry = ALGORITHMS
    experience: ClassVar[Literal["rollout", "replay"]]
    heads: ClassVar[tuple[str, ...]]
    """The types of head that it trains. A head that names no type gets the first."""
    targets: ClassVar[tuple[str, ...]] = ()
    """The names of the networks that have a target: a copy of the weights that lags behind them."""
    evaluate_every: ClassVar[int] = 10_000
    """Environment steps between evaluations, unless the config says otherwise."""

    num_envs: NumEnvs = 1
    batch_size: BatchSize = 256
    gamma: Fraction = 0.99
    learning_rate: Scheduled = constant(1e-3)
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None
    normalize_rewards: bool = False
    curiosity: Annotated[CuriosityConfig | None, Switch] = None

    def default_model(self, encoder: Encoder, action_space: Space) -> dict[str, Any]:
        """Return the spec for a run that is given none. `encoder` is the default one for the observations."""
        return {"encoder": encoder, "head": {"type": self.heads[0]}}

    def complete_head(self, head: Head, action_space: Space) -> Head:
        """Return `head`, or one route of it, with the algorithm's own defaults for what it leaves open."""
        return head

    def check_model(self, plan: Plan) -> None:
        """Raise a `SpecError` if the algorithm cannot train this model."""

    def networks(self, plan: Plan) -> Mapping[str, NetworkSpec]:
        """Return what learns beside the model that acts, by name. `plan` is that model's."""
        return {}

    def update(self, learner: Learner, batch: Batch) -> None:
        """Learn from one minibatch."""
        raise NotImplementedError

    def summarize(self, metrics: Arrays, batches: Batch) -> dict[str, float]:
        """Return the run's metrics from what some updates logged, each `[updates, ...]`. By default, the means."""
        return {name: sum(x.ravel().tolist()) / x.size for name, x in metrics.items()}


ALGORITHMS.base = Algorithm


def built_in_algorithms() -> list[str]:
    """Return the names of twinrl's own algorithms, which importing them registers."""
    importlib.import_module("twinrl.algorithms")
    return list(ALGORITHMS.builtin)


def choose_algorithm(value: Any) -> Algorithm:
    """Return the algorithm that a config's entry stands for."""
    built_in_algorithms()
    algorithm: Algorithm = Algorithm.choose(value)
    return algorithm


AlgorithmSpec = Annotated[Algorithm, chosen_by(choose_algorithm), AsDict]


class RolloutAlgorithm(Algorithm):
    """Collects `rollout_steps` steps in each environment, and learns from them for some `epochs`.

    Its `update` gets a `RolloutBatch`, whose advantages come from GAE.
    """

    experience = "rollout"
    heads = ("actor_critic",)
    evaluate_every = 50_000

    num_envs: NumEnvs = 8
    max_grad_norm: Positive | None = 0.5
    normalize_rewards: bool = True
    rollout_steps: Repeats = 128
    epochs: Epochs = 1
    gae_lambda: Fraction = 0.95
    normalize_advantages: bool = True
    sequence_length: Size | None = None
    """With memory: how many steps a gradient flows back through."""

    @model_validator(mode="after")
    def _whole_sequences(self) -> Self:
        for name, size in {"rollout_steps": self.rollout_steps, "batch_size": self.batch_size}.items():
            if size % (self.sequence_length or 1):
                raise ValueError(f"{name} ({size}) must be a multiple of sequence_length.")
        return self

    def epoch_limits(self) -> dict[str, float]:
        """Return limits on metrics. Learning from a rollout ends after an epoch whose mean is past one."""
        return {}


class Prioritized(Options):
    """Prioritised replay (Schaul et al., 2016)."""

    alpha: Rate = 0.6
    beta: ScheduledFraction = Schedule(start=0.4, end=1, steps=100_000)


class ReplayWindow(NamedTuple):
    """The steps that are replayed together for a model with memory (Kapturowski et al., 2019)."""

    burn_in: int
    """The first steps, which only warm the memory up."""
    length: int
    """The steps after those, which are learned from."""


class ReplayAlgorithm(Algorithm):
    """Runs `updates` gradient steps after every `train_every` environment steps, on draws from a replay.

    Its `update` gets a `ReplayBatch`; or for a model with memory, a `SequenceBatch`.
    """

    experience = "replay"

    train_every: Repeats = 1
    updates: Repeats = 1
    learning_starts: Count = 1000
    replay_size: Size = 100_000
    n_step: NStep = 1
    prioritized: Annotated[Prioritized | None, Switch] = None

    def explore(self, plan: Plan) -> Exploration:
        """Return how actions are chosen while training."""
        return SampleFromPolicy(plan)

    def replay_window(self) -> ReplayWindow:
        """Return what is replayed for a model with memory, or raise a `SpecError` if that cannot be trained."""
        raise SpecError(
            f"model.memory: {self.type} learns from single steps, so it cannot train one. Use ppo, or frame_stack."
        )

    def needs_next_action(self) -> bool:
        """Return whether a log's batches must hold the `next_action`."""
        return False

    def copy_targets_every(self) -> int | None:
        """Return the environment steps between whole copies to the targets. None if `update` moves them itself."""
        return None
