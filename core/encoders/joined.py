"""The base class of encoders that join other encoders' outputs."""

from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import BuiltEncoder, Encoder
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.scope import Scope
from twinrl.core.specs.options import Sizes


class JoinedEncoder(Encoder):
    """An encoder that ends in optional dense layers, after it has joined the features of its parts."""

    hidden: Sizes = ()
    activation: Activation = "relu"
    layer_norm: bool = False
    init: Init = HIDDEN

    def build_hidden(self, scope: Scope, inputs: int) -> BuiltEncoder:
        """Declare the `hidden` layers for joined features `[N, inputs]`, and return them with their output size."""
        return scope.hidden(inputs, self.hidden, self.activation, self.init, self.layer_norm)
