"""What Gymnasium's own checker refuses, less what does a run no harm.

Its parts are called one by one. As a whole it would take masked actions, and refuse an environment that reuses its
arrays, draws from a generator of its own, or is cut off after one step. Its warnings are about style.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker

from twinrl.core.spaces import tree
from twinrl.envs.checking.observations import ROOT
from twinrl.envs.checking.report import Finding
from twinrl.envs.making import Env


def interface_faults(env: Env, action: Any) -> Iterator[Finding]:
    """`action` is one that the plain environment `env` allows after `reset(seed=0)`."""
    part = "spaces"
    try:
        with warnings.catch_warnings(action="ignore"):
            passive_env_checker.check_action_space(env.action_space)
            passive_env_checker.check_observation_space(env.observation_space)
            part = "reset"
            obs, _ = passive_env_checker.env_reset_passive_checker(env, seed=0)
            wrong_types = list(_wrong_types(env, obs))
            part = "step"
            passive_env_checker.env_step_passive_checker(env, action)
    except AssertionError as error:
        yield Finding("interface", part, f"Gymnasium's checker says: {error}")
    else:
        yield from wrong_types


def _wrong_types(env: Env, obs: Any) -> Iterator[Finding]:
    """Gymnasium counts these as outside their space, but does not say which part is, or why."""
    for path, leaf in tree.leaves(env.observation_space):
        value = tree.get(obs, path)
        is_array = isinstance(leaf, spaces.Box) and isinstance(value, np.ndarray)
        if is_array and not np.can_cast(value.dtype, np.dtype(leaf.dtype)):
            message = f"Its numbers are {value.dtype}, but its space has {leaf.dtype}. Give both one dtype."
            yield Finding("outside_space", tree.dotted(ROOT, path), message)
