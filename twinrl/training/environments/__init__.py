"""Gymnasium environments: their config, making one, stepping many, and evaluating a model in one."""

from twinrl.training.environments.config import EnvConfig
from twinrl.training.environments.evaluation import Evaluation, evaluate
from twinrl.training.environments.frames import Stacking
from twinrl.training.environments.making import make_env, with_exact_id
from twinrl.training.environments.rewards import RewardNormalizer
from twinrl.training.environments.saved import describe_env, model_env, saved_env
from twinrl.training.environments.vector import Environments, Step

__all__ = [
    "EnvConfig",
    "Environments",
    "Evaluation",
    "RewardNormalizer",
    "Stacking",
    "Step",
    "describe_env",
    "evaluate",
    "make_env",
    "model_env",
    "saved_env",
    "with_exact_id",
]
