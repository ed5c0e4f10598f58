"""Memory: what every kind shares, the previous actions and rewards, and LSTM and GRU."""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from twinrl.core.graph.call import Call
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Tensor
from twinrl.core.specs.options import Count, Size
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

Remember = Callable[[Call, Tensor, Timeline], Tensor]
Depth = Annotated[Size, Field(le=1000)]
Steps = Annotated[Count, Field(le=10_000)]
MEMORIES: Registry["Memory"] = Registry("memory")


class Memory(Piece):
    registry = MEMORIES

    size: Size = 128
    prev_actions: Steps = 0
    prev_rewards: Steps = 0

    def build(self, scope: Scope, inputs: int) -> Remember:
        """Return `forward(call, x [B, T, inputs], timeline)`, which gives `[B, T, size]` and updates `call.state`."""
        raise NotImplementedError


MEMORIES.base = Memory
MemorySpec = Annotated[Memory, chosen_by(Memory.choose), AsDict]
