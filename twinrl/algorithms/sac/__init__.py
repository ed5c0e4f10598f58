"""Soft actor-critic (Haarnoja et al., 2018), for continuous actions and for discrete ones (Christodoulou, 2019).

`algorithm.py` has the options and the update. The two kinds of action differ only in their critics, and in how
an expectation over the policy is taken: `continuous.py` samples, and `discrete.py` sums.
"""

from twinrl.algorithms.sac.algorithm import Sac

__all__ = ["Sac"]
