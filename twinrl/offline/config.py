"""The settings of a run that learns from a log."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from twinrl.core.errors import SpecError
from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.q_learning import ErrorLoss
from twinrl.core.learning.schedules import Schedule, Scheduled
from twinrl.core.model.spec import ModelSpec
from twinrl.core.specs.documents import read_document, read_mapping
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
from twinrl.core.specs.registry import Piece
from twinrl.logs.options import LogOptions
from twinrl.logs.reading import with_options
from twinrl.training.algorithms import Rate
from twinrl.training.config import Init, key_of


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
        return value.registry.name_of(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


class OfflineConfig(Options):
    log: LogOptions = LogOptions()
    model: Annotated[dict[str, Any], BeforeValidator(_spec_values)] = Field(default_factory=dict)
    init: Annotated[
        Init | None, BeforeValidator(lambda x: {"from": x} if isinstance(x, str | os.PathLike) else x)
    ] = None

    target: Annotated[Literal["max", "sarsa"], AnyCase] = "max"
    gamma: Fraction = 0.99
    conservative_weight: NonNegative | None = None
    """Left out: 2, or on a log of one-step episodes a tenth of the rewards' standard deviation."""
    reward_burnin: Count = 0
    target_update_rate: Rate = 0.01
    double: bool = True
    loss: ErrorLoss = "mse"
    reward_scale: Positive = 1.0
    max_candidates: Annotated[Size, Field(le=100_000)] | None = None
    temperature: NonNegative = 0.0

    steps: Size = 10_000
    batch_size: Annotated[Size, Field(le=1_000_000)] = 128
    learning_rate: Scheduled = Schedule(start=1e-3, end=5e-5, steps=10_000)
    """Its length is fixed, so that a run resumed with more steps equals one that had them from the start."""
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None

    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.1
    log_every: Size = 250
    evaluate_every: Size | None = 2000
    checkpoint_every: Size = 2000
    seed: Count = 0
    dtype: Annotated[Literal["float32", "float64"], AnyCase] = "float32"
    worker_timeout: Annotated[Positive, Field(le=1e6)] = 300.0


ConfigSource: TypeAlias = OfflineConfig | Mapping[str, Any] | str | os.PathLike[str]


def read_config(source: ConfigSource | None, changes: Mapping[str, Any]) -> OfflineConfig:
    config = written_config(source)
    return config.replace(**{**changes, "log": with_options(config.log, changes.get("log", {}))})


def written_config(source: ConfigSource | None) -> OfflineConfig:
    """A config that knows which keys were written. A spec's path in a file is looked for beside it first."""
    if not isinstance(source, str | os.PathLike):
        return OfflineConfig.read({} if source is None else source)
    data = read_mapping(source)
    spec = data.get(key := key_of(data, "model"))
    if isinstance(spec, str) and os.path.isfile(beside := Path(source).parent / spec):
        data[key] = beside
    try:
        return OfflineConfig.read(data)
    except SpecError as error:
        raise SpecError(f"{source}: {error}") from None
