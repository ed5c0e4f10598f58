"""The base of encoders that join other encoders' outputs."""

from twinrl.core.graph.activations import Activation
from twinrl.core.graph.encoder import (
    Encoded,
    Encoder,
)
from twinrl.core.graph.initializers import HIDDEN, Init
from twinrl.core.graph.scope import Scope
from twinrl.core.specs.options import Sizes


class JoinedEncoder(Encoder):
    """Ends in optional dense layers."""

    hidden: Sizes = ()
    activation: Activation = "relu"
    layer_norm: bool = False
    init: Init = HIDDEN

    def finish(self, scope: Scope, inputs: int) -> Encoded:
        return scope.hidden(inputs, self.hidden, self.activation, self.init, self.layer_norm)
