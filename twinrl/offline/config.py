"""The settings of a run that learns from a log."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from twinrl.core.learning.optimizers import Optimizer
from twinrl.core.learning.q_learning import ErrorLoss
from twinrl.core.learning.schedules import Scheduled, constant
from twinrl.core.specs.documents import read_document
from twinrl.core.specs.model import ModelSpec
from twinrl.core.specs.options import (
    AnyCase,
    Count,
    Fraction,
    Number,
    Options,
    Positive,
    Size,
    canonical_word,
)
from twinrl.offline.logs.options import LogOptions
from twinrl.training.algorithms import Rate, Weight


def _spec_values(model: Any) -> Any:
    """A spec as plain values. It is validated once the log has said which head it needs."""
    if isinstance(model, ModelSpec):
        return {key: value for key, value in model.to_dict().items() if key in model.model_fields_set}
    values = read_document(model) if isinstance(model, str | os.PathLike) else model
    return (
        {canonical_word(key): value for key, value in values.items()}
        if isinstance(values, dict)
        else values or {}
    )


class OfflineConfig(Options):
    log: LogOptions = LogOptions()
    model: Annotated[dict[str, Any], BeforeValidator(_spec_values)] = Field(default_factory=dict)

    target: Annotated[Literal["max", "sarsa"], AnyCase] = "max"
    gamma: Fraction = 0.99
    conservative_weight: Weight | None = None
    """Left out: 1, or on a log of one-step episodes a tenth of the rewards' standard deviation."""
    reward_burnin: Count = 0
    target_update_rate: Rate = 0.01
    double: bool = True
    loss: ErrorLoss = "mse"
    reward_scale: Positive = 1.0
    max_candidates: Annotated[Size, Field(le=100_000)] | None = None
    temperature: Weight = 0.0

    steps: Size = 10_000
    batch_size: Annotated[Size, Field(le=1_000_000)] = 128
    learning_rate: Scheduled = constant(1e-3)
    optimizer: Optimizer = Optimizer()
    max_grad_norm: Positive | None = None

    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.1
    log_every: Size = 250
    evaluate_every: Size | None = 2000
    checkpoint_every: Size = 2000
    seed: Count = 0
