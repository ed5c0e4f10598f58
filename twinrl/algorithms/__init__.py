"""The built-in algorithms. Each owns its options, default model, networks and update. Importing registers them."""

# ruff: noqa: F401
from twinrl.algorithms import dqn, ppo, sac
