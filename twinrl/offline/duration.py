"""How long to learn from a small log of one-step episodes, before the model fits the rewards' noise."""

from collections.abc import Callable

import numpy as np

from twinrl.core.execution.workers import Workers
from twinrl.logs.log import Log
from twinrl.offline.config import OfflineConfig
from twinrl.offline.provenance import split
from twinrl.offline.trainer import LogTrainer

_FEWEST_DECISIONS = 100
_HARMLESS_USES = 20
_TESTED_SHARE = 0.25
_SLACK = 0.02
"""Of the rewards' variance. The best actions are told apart a little after the least error is reached."""
_PATIENCE = 3
_GROWTH = 1.2


def may_overfit(log: Log, config: OfflineConfig) -> bool:
    """Whether `steps` was left out, and its default would go over such a log many times."""
    algorithm = config.algorithm
    if algorithm.head_kind() != "q":  # The trial measures the error of Q-values.
        return False
    count = len(log.decisions.reward)
    small = _FEWEST_DECISIONS <= count < config.steps * algorithm.batch_size / _HARMLESS_USES
    return small and "steps" not in config.model_fields_set and bool(log.decisions.terminal.all())


def choose_steps(
    log: Log, config: OfflineConfig, make_trainer: Callable[[Log], LogTrainer], workers: Workers
) -> int:
    """The most updates after which a trial run still predicts the rewards of unseen decisions near its best."""
    fitted, tested = (log.select(part) for part in split(len(log.lengths), _TESTED_SHARE, config.seed))
    trainer, slack = make_trainer(fitted), _SLACK * float(log.decisions.reward.var())
    chosen, least, misses = config.steps, np.inf, 0
    while trainer.steps < config.steps and misses < _PATIENCE:
        due = min(trainer.steps * _GROWTH, config.steps - 1)
        while trainer.steps <= due:
            trainer.advance()
        # Every worker must come to the same number.
        error = float(workers.sum(np.array([trainer.reward_error(tested)]))[0]) / workers.size
        least, misses = min(least, error), misses + 1
        if error <= least + slack:
            chosen, misses = trainer.steps, 0
    return chosen
