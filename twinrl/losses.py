"""The usual losses and targets, for an algorithm's `update` or a head's own loss."""

from twinrl.core.learning.losses import (
    expectile_loss,
    generalized_advantages,
    huber,
    quantile_huber,
    squared_error,
    td_target,
)

__all__ = [
    "expectile_loss",
    "generalized_advantages",
    "huber",
    "quantile_huber",
    "squared_error",
    "td_target",
]
