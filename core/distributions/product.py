"""Former names of classes that are now in `graph/`."""

from twinrl.core.graph.action_distribution import ActionDistribution as Product
from twinrl.core.graph.factors import Factor, Factors

__all__ = ["Factor", "Factors", "Product"]
