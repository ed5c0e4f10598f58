"""The built-in algorithms. Each is written as a user's own is, and can be subclassed. Importing registers them."""

from twinrl.algorithms.bc import Bc
from twinrl.algorithms.cql import Cql
from twinrl.algorithms.dqn import Dqn
from twinrl.algorithms.iql import Iql
from twinrl.algorithms.ppo import Ppo
from twinrl.algorithms.sac import Sac
from twinrl.algorithms.td3 import Td3
from twinrl.training.algorithm import ALGORITHMS

__all__ = ["Bc", "Cql", "Dqn", "Iql", "Ppo", "Sac", "Td3"]

for _algorithm in (Bc, Cql, Dqn, Iql, Ppo, Sac, Td3):
    ALGORITHMS.register(_algorithm.__name__.lower())(_algorithm)
