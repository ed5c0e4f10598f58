"""The `algorithm:` of a run config."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import EncoderSpec
from twinrl.core.graph.preprocessor import PreprocessorSpec
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.q_learning import ErrorLoss
from twinrl.core.learning.schedules import Schedule, Scheduled, ScheduledFraction, constant
from twinrl.core.specs.options import Count, Fraction, NonNegative, Number, Options, Positive, Size, Sizes
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

Rate = Annotated[Number, Field(gt=0, le=1)]
Repeats = Annotated[Size, Field(le=1_000_000)]
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)
"""Annotates optional settings, so that `true` gives their defaults and `false` none."""
ALGORITHMS: Registry["Algorithm"] = Registry("algorithm")
LONGEST_DEFAULT_SEQUENCE = 16
"""PPO's `sequence_length`, when it is left out, is the largest divisor of `rollout_steps` up to this."""


class Curiosity(Options):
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
    registry = ALGORITHMS
    head: ClassVar[str]
    """The type of a head that names none."""
    evaluate_every: ClassVar[int] = 10_000

    num_envs: Annotated[Size, Field(le=100_000)] = 1
    batch_size: Annotated[Size, Field(le=10_000_000)] = 256
    gamma: Fraction = 0.99
    learning_rate: Scheduled = constant(1e-3)
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None
    normalize_rewards: bool = False
    curiosity: Annotated[Curiosity | None, Switch] = None


ALGORITHMS.base = Algorithm
AlgorithmSpec = Annotated[Algorithm, chosen_by(Algorithm.choose), AsDict]


@ALGORITHMS.register("ppo")
class Ppo(Algorithm):
    head = "actor_critic"
    evaluate_every = 50_000

    num_envs: Annotated[Size, Field(le=100_000)] = 8
    max_grad_norm: Positive | None = 0.5
    normalize_rewards: bool = True
    rollout_steps: Repeats = 128
    epochs: Annotated[Size, Field(le=1000)] = 10
    gae_lambda: Fraction = 0.95
    clip_range: Scheduled = constant(0.2)
    value_clip: Positive | None = None
    value_weight: NonNegative = 0.5
    entropy_weight: Scheduled = constant(0.0)
    normalize_advantages: bool = True
    target_kl: Positive | None = None
    sequence_length: Size | None = None
    """With memory: how many steps a gradient flows back through."""

    @model_validator(mode="after")
    def _whole_sequences(self) -> Self:
        for name in ("rollout_steps", "batch_size"):
            if (size := getattr(self, name)) % (self.sequence_length or 1):
                raise ValueError(f"{name} ({size}) must be a multiple of sequence_length.")
        return self


class Prioritized(Options):
    """Prioritised replay (Schaul et al., 2016)."""

    alpha: Rate = 0.6
    beta: ScheduledFraction = Schedule(start=0.4, end=1, steps=100_000)


class OffPolicy(Algorithm):
    train_every: Repeats = 1
    updates: Repeats = 1
    learning_starts: Count = 1000
    replay_size: Size = 100_000
    n_step: Annotated[Size, Field(le=1000)] = 1
    prioritized: Annotated[Prioritized | None, Switch] = None


@ALGORITHMS.register("dqn")
class Dqn(OffPolicy):
    head = "q"

    batch_size: Annotated[Size, Field(le=10_000_000)] = 64
    max_grad_norm: Positive | None = 10.0
    train_every: Repeats = 4
    n_step: Annotated[Size, Field(le=1000)] = 3
    double: bool = True
    loss: ErrorLoss = "huber"
    epsilon: ScheduledFraction | None = None
    """Left out: none with noisy layers, else from 1 to 0.05 over 10,000 steps."""
    target_update_every: Size | None = None
    """Environment steps between copies. Left out: 500, unless there is a `target_update_rate`."""
    target_update_rate: Rate | None = None
    sequence_length: Annotated[Size, Field(le=10_000)] = 8
    burn_in: Annotated[Count, Field(le=10_000)] = 4

    @model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.target_update_every and self.target_update_rate:
            raise ValueError("give target_update_every (a copy) or target_update_rate (a blend), not both.")
        return self


class Critic(Options):
    """Each of SAC's critics: `encoder` reads the observation, and `hidden` its features and the action."""

    preprocessors: tuple[PreprocessorSpec, ...] | None = None
    """Left out: those of the model."""
    encoder: EncoderSpec | None = None
    hidden: Sizes = (256, 256)
    activation: Activation = "relu"
    layer_norm: bool = False


@ALGORITHMS.register("sac")
class Sac(OffPolicy):
    head = "policy"
    evaluate_every = 5000

    replay_size: Size = 300_000
    critic: Critic = Critic()
    target_update_rate: Rate = 0.005
    temperature: Positive = 1.0
    learn_temperature: bool = True
    target_entropy: Number | None = None
    """For actions scaled to [-1, 1]. Left out: minus their number."""
