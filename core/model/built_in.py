"""Importing this registers every built-in part under its name."""

# ruff: noqa: F401
from twinrl.core.distributions import autoregressive
from twinrl.core.encoders import graphs, multi_input, rllib, sets, stacks
from twinrl.core.heads import critics, policy, q, routed
from twinrl.core.layers import attention, basic, images, joins, norms, pointwise, reductions, series, shapes
from twinrl.core.memory import gtrxl, recurrent
from twinrl.core.preprocessors import normalize, scale_features
