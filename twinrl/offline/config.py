"""The settings of a run that learns from a log."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from twinrl.algorithms.cql import Cql
from twinrl.core.execution.q_learning import ErrorLoss
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.schedules import Schedule, Scheduled
from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.documents import read_document
from twinrl.core.specs.options import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    Number,
    Options,
    Positive,
    Size,
    canonical_word,
)
from twinrl.core.specs.places import at
from twinrl.core.specs.registry import Piece, loose
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import with_options
from twinrl.training.algorithm import (
    ENVIRONMENT_OPTIONS,
    AlgorithmSpec,
    Rate,
    ReplayAlgorithm,
)
from twinrl.training.assignments import Assignment, key_of
from twinrl.training.config_files import TrainingConfig, as_list

_ALGORITHM_KEYS = (
    "target", "gamma", "conservative_weight", "reward_burnin", "target_update_rate", "double", "loss",
    "batch_size", "learning_rate", "optimizer", "max_grad_norm",
)  # fmt: skip
Bounds = Annotated[tuple[Number, ...], BeforeValidator(as_list)]
"""One number for all components of an action, or one for each."""


def _spec_values(model: Any) -> Any:
    """A spec as JSON values. It is validated once the log has said which head it needs."""
    if isinstance(model, ModelSpec):
        return {key: value for key, value in model.to_dict().items() if key in model.model_fields_set}
    values = read_document(model) if isinstance(model, str | os.PathLike) else _plain(model)
    if not isinstance(values, dict):
        return values or {}
    return {canonical_word(key): value for key, value in values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Options):
        return value.to_dict()
    if isinstance(value, type) and issubclass(value, Piece):
        return value.registry.written_name(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


class OfflineConfig(TrainingConfig):
    default_algorithm: ClassVar[str] = "cql"

    log: LogOptions = LogOptions()
    model: Annotated[dict[str, Any], BeforeValidator(_spec_values)] = Field(default_factory=dict)

    algorithm: AlgorithmSpec = Field(default_factory=Cql)

    # `_ALGORITHM_KEYS`. One that is written applies to any algorithm that has it. The defaults are those of cql.
    target: Annotated[Literal["max", "sarsa"], AnyCase] = "max"
    gamma: Fraction = 0.99
    conservative_weight: NonNegative | None = None
    reward_burnin: Count = 0
    target_update_rate: Rate = 0.01
    double: bool = True
    loss: ErrorLoss = "mse"
    batch_size: Annotated[Size, Field(le=1_000_000)] = 128
    learning_rate: Scheduled = Schedule(start=1e-3, end=5e-5, steps=10_000)
    """Its length is fixed, so that a run resumed with more steps equals one that had them from the start."""
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None

    action_bounds: tuple[Bounds, Bounds] | None = None
    """The lowest and the highest continuous action, for a policy. Left out, they are the log's own."""
    reward_scale: Positive = 1.0
    max_candidates: Annotated[Size, Field(le=100_000)] | None = None
    temperature: NonNegative = 0.0
    steps: Size = 10_000
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.1
    log_every: Size = 250
    evaluate_every: Size | None = 2000
    checkpoint_every: Size = 2000

    @model_validator(mode="after")
    def _algorithm_fits(self) -> Self:
        self.full_algorithm()
        return self

    def full_algorithm(self) -> ReplayAlgorithm:
        """Return the algorithm, with those of its options that are written at the top level."""
        algorithm = self.algorithm
        if not isinstance(algorithm, ReplayAlgorithm):
            raise ValueError(
                f"algorithm: {algorithm.type} learns from its own rollouts, so it cannot use a log. "
                "Use cql, bc, iql, or another algorithm that learns from a replay."
            )
        fields = type(algorithm).model_fields
        for name in ENVIRONMENT_OPTIONS:
            if name in algorithm.model_fields_set and getattr(algorithm, name) != fields[name].default:
                raise ValueError(
                    f"algorithm.{name}: applies to training in an environment, and not to a log."
                )
        written = [name for name in _ALGORITHM_KEYS if name in self.model_fields_set]
        for name in written:
            if name not in fields:
                raise ValueError(f"{name}: {algorithm.type} has no such option.")
            if name in algorithm.model_fields_set:
                raise ValueError(f"{name} is given twice, at the top level and under algorithm. Keep one.")
        return algorithm.replace(**{name: getattr(self, name) for name in written})

    def to_save(self, algorithm: ReplayAlgorithm) -> dict[str, Any]:
        """Return the config as a run saves it, with every option of its `algorithm` written out, once."""
        saved = {
            key: value for key, value in self.to_dict().items() if key not in ("algorithm", *_ALGORITHM_KEYS)
        }
        options = {key: value for key, value in algorithm.to_dict().items() if key not in ENVIRONMENT_OPTIONS}
        if type(algorithm) is not Cql:
            return saved | {"algorithm": options}
        return saved | {key: options[key] for key in _ALGORITHM_KEYS}

    @classmethod
    def write_out(cls, path: tuple[str, ...], value: Any) -> Any:
        """The flags for reading the log have been validated already."""
        return (
            value.model_dump(exclude_unset=True)
            if isinstance(value, LogOptions)
            else super().write_out(path, value)
        )

    @classmethod
    def _overridden(cls, name: str, own: Any, override: Any) -> Any:
        """The flags for reading the log are added to the config's, and its options stay with the same algorithm."""
        if name == "log":
            with at("log"):
                own = LogOptions.read({} if own is None else own)
            return with_options(own, override)
        if name == "algorithm" and isinstance(own, Mapping):
            is_the_same = loose(str(own.get(key_of(own, "type")))) == loose(override)
            return own if is_the_same else override
        return super()._overridden(name, own, override)


ConfigSource: TypeAlias = OfflineConfig | Mapping[str, Any] | str | os.PathLike[str]


def read_config(
    source: ConfigSource | None, overrides: Mapping[str, Any], assignments: Sequence[Assignment] = ()
) -> OfflineConfig:
    """Return the validated config, which knows which keys were written; see `TrainingConfig.load`."""
    return OfflineConfig.load({} if source is None else source, overrides, assignments)
