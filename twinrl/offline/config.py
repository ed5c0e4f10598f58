"""The settings of a run that learns from a log."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from twinrl.algorithms.cql import Cql
from twinrl.algorithms.q_learning import ErrorLoss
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
from twinrl.core.specs.registry import Piece
from twinrl.logs.log import Log
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import with_options
from twinrl.training.algorithm import Rate
from twinrl.training.config_files import TrainingConfig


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
    log: LogOptions = LogOptions()
    model: Annotated[dict[str, Any], BeforeValidator(_spec_values)] = Field(default_factory=dict)

    # The options of the algorithm; `algorithms/cql.py` explains its own.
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

    reward_scale: Positive = 1.0
    max_candidates: Annotated[Size, Field(le=100_000)] | None = None
    temperature: NonNegative = 0.0
    steps: Size = 10_000
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.1
    log_every: Size = 250
    evaluate_every: Size | None = 2000
    checkpoint_every: Size = 2000

    def algorithm_for(self, log: Log) -> Cql:
        """Return the algorithm, with this config's options and the defaults that depend on the log."""
        options = {name: getattr(self, name) for name in Cql.model_fields if name in type(self).model_fields}
        return Cql(**options).for_log(log, self.reward_scale)

    @classmethod
    def _overridden(cls, name: str, own: Any, override: Any) -> Any:
        """The flags for reading the log are added to the config's own settings."""
        if name == "log":
            with at("log"):
                own = LogOptions.read({} if own is None else own)
            return with_options(own, override)
        return override


ConfigSource: TypeAlias = OfflineConfig | Mapping[str, Any] | str | os.PathLike[str]


def read_config(source: ConfigSource | None, overrides: Mapping[str, Any]) -> OfflineConfig:
    """Return the validated config, which knows which keys were written; see `TrainingConfig.load`."""
    return OfflineConfig.load({} if source is None else source, overrides)
