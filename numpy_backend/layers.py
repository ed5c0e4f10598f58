"""The leaf layers in NumPy: core's own formulas, over a dict of arrays."""

from twinrl.core.networks.call import BoundLayers
from twinrl.core.networks.leaves import Leaf
from twinrl.core.ops import Tensor


class ArrayLayers(BoundLayers):
    """Statistics change in place, as a native layer's do."""

    def assign(self, leaf: Leaf, key: str, value: Tensor) -> None:
        self.weights[leaf.names[key]][...] = value
