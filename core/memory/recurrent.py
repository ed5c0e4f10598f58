"""The `lstm` and `gru` memories."""

from typing import ClassVar

from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import UNIT, Init
from twinrl.core.graph.memory import MEMORIES, LayerCount, Memory, MemoryForward
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Tensor


class _Recurrent(Memory):
    """A stack of recurrent layers. Each entry of the state is `[B, layers, size]`."""

    primitive: ClassVar[type[primitives.Recurrent]]

    layers: LayerCount = 1
    init: Init = UNIT

    def build_sequences(self, scope: Scope, inputs: int) -> MemoryForward:
        state_keys = [scope.state(name, (self.layers, self.size)) for name in self.primitive.states]
        layers = []
        for index in range(self.layers):
            layer = self.primitive(inputs if index == 0 else self.size, self.size, self.init)
            layers.append(scope.child("layers", index).add(layer, (self.size,)))

        def forward(call: Call, x: Tensor, timeline: Timeline) -> Tensor:
            final_states = []
            for index, layer in enumerate(layers):
                state = tuple(call.state[key][:, index] for key in state_keys)
                x, final_state = layer(call, x, state, timeline.start, timeline.valid)
                final_states.append(final_state)
            for position, key in enumerate(state_keys):
                call.state[key] = call.ops.stack([state[position] for state in final_states], axis=1)
            return x

        return forward


@MEMORIES.register("lstm")
class Lstm(_Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

    primitive = primitives.Lstm


@MEMORIES.register("gru")
class Gru(_Recurrent):
    """Gated recurrent units (Cho et al., 2014)."""

    primitive = primitives.Gru
