"""LSTM and GRU."""

from typing import ClassVar

from twinrl.core.graph import primitives
from twinrl.core.graph.call import Call
from twinrl.core.graph.initializers import UNIT, Init
from twinrl.core.graph.memory import MEMORIES, Depth, Memory, Remember
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Tensor


class _Recurrent(Memory):
    primitive: ClassVar[type[primitives.Recurrent]]

    layers: Depth = 1
    init: Init = UNIT

    def build(self, scope: Scope, inputs: int) -> Remember:
        keys = [scope.state(name, (self.layers, self.size)) for name in self.primitive.states]
        cells = [
            scope.child("layers", index).add(
                self.primitive(self.size if index else inputs, self.size, self.init), (self.size,)
            )
            for index in range(self.layers)
        ]

        def forward(call: Call, x: Tensor, time: Timeline) -> Tensor:
            ends = []
            for index, cell in enumerate(cells):
                x, end = cell(
                    call, x, tuple(call.state[key][:, index] for key in keys), time.start, time.valid
                )
                ends.append(end)
            for part, key in enumerate(keys):
                call.state[key] = call.ops.stack([end[part] for end in ends], 1)
            return x

        return forward


@MEMORIES.register("lstm")
class Lstm(_Recurrent):
    primitive = primitives.Lstm


@MEMORIES.register("gru")
class Gru(_Recurrent):
    primitive = primitives.Gru
