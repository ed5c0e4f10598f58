"""The primitives in NumPy: core's own formulas, over a dict of arrays."""

from twinrl.core.graph.call import BoundLayers
from twinrl.core.graph.primitives import Primitive
from twinrl.core.ops import Tensor


class ArrayLayers(BoundLayers):
    """Statistics change in place, as a native layer's do."""

    def assign(self, primitive: Primitive, key: str, value: Tensor) -> None:
        self.weights[primitive.names[key]][...] = value
