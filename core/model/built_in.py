"""Importing this registers every built-in part under its name."""

# ruff: noqa: F401
from twinrl.core.encoders import multi_input, rllib, sets, stacks
from twinrl.core.heads import critics, policy, q, routed
from twinrl.core.layers import basic, images, norms, pointwise, series
from twinrl.core.memory import gtrxl, recurrent
from twinrl.core.preprocessors import normalize, scale_features
