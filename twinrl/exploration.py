"""The ways in which an algorithm can explore. An algorithm's `explore` returns one."""

from twinrl.training.experience.exploration import EpsilonGreedy, NoisyActions, SampleFromPolicy

__all__ = ["EpsilonGreedy", "NoisyActions", "SampleFromPolicy"]
