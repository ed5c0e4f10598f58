"""Another library's weights, each of which must be used or left behind on purpose."""

import numpy as np

from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array
from twinrl.interop.parts import Linear


class SourceWeights:
    """The weights in `source`, by the names that `library` gives them."""

    def __init__(self, source: dict[str, Array], library: str) -> None:
        self.source = source
        self._library = library
        self._unused = set(source)

    def take(self, name: str) -> Array:
        """Return a weight, and count it as used."""
        if name not in self.source:
            raise FormatError(
                f"the weight {name} is missing, so this is not a network that {self._library} builds."
            )
        self._unused.discard(name)
        return self.source[name]

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.source)

    def drop(self, *prefixes: str) -> None:
        """Leave behind, on purpose, the weights whose names start with any of `prefixes`."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def check_all_used(self) -> None:
        if self._unused:
            raise UnsupportedError(f"the weight {min(self._unused)} belongs to no layer that twinrl knows.")

    def layer(self, name: str) -> Linear:
        """Take the `torch.nn.Linear` or `Conv2d` called `name`."""
        return Linear.from_torch(self.take(f"{name}.weight"), self.take(f"{name}.bias"))

    def lstm_layers(self, name: str) -> list[dict[str, Array]]:
        """Take the `torch.nn.LSTM` called `name`. Return the canonical weights of each of its layers."""
        layers: list[dict[str, Array]] = []
        while f"{name}.weight_ih_l{len(layers)}" in self.source:
            index = len(layers)
            kernel = self.take(f"{name}.weight_ih_l{index}").T
            recurrent_kernel = self.take(f"{name}.weight_hh_l{index}").T
            bias = np.zeros(kernel.shape[1])  # torch has two biases, or none. Only their sum matters.
            for bias_name in (f"{name}.bias_ih_l{index}", f"{name}.bias_hh_l{index}"):
                if bias_name in self.source:
                    bias = bias + self.take(bias_name)
            layers.append({"kernel": kernel, "recurrent_kernel": recurrent_kernel, "bias": bias})
        return layers
