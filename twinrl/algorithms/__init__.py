"""The built-in algorithms. Each owns its options, default model, networks and update. Importing registers them."""

# ruff: noqa: F401
from twinrl.algorithms import bc, cql, dqn, iql, ppo, sac, td3
