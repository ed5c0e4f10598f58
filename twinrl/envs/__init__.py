"""Gymnasium environments: their config, making one, stepping many, and evaluating a model in one."""

from twinrl.envs.config import EnvConfig
from twinrl.envs.evaluation import Evaluation, evaluate
from twinrl.envs.frames import Stacking
from twinrl.envs.making import make_env, with_exact_id
from twinrl.envs.saved import describe_env, model_env, saved_env
from twinrl.envs.stepping import Environments, Step

__all__ = [
    "EnvConfig",
    "Environments",
    "Evaluation",
    "Stacking",
    "Step",
    "describe_env",
    "evaluate",
    "make_env",
    "model_env",
    "saved_env",
    "with_exact_id",
]
