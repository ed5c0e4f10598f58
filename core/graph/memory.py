"""The base class of memories, which carry a state from step to step."""

from collections.abc import Callable
from typing import Annotated, TypeAlias

from pydantic import Field

from twinrl.core.graph.call import Call
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Tensor
from twinrl.core.specs.options import Count, Size
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

MemoryForward: TypeAlias = Callable[[Call, Tensor, Timeline], Tensor]
"""A built memory. It maps `x [B, T, inputs]` to `[B, T, size]`, and puts its next state in `call.state`."""
LayerCount = Annotated[Size, Field(le=1000)]
HistoryLength = Annotated[Count, Field(le=10_000)]
MEMORIES: Registry["Memory"] = Registry("memory")


class Memory(Piece):
    """Runs along time, between the encoder and the head. Its fields are its options in a spec."""

    registry = MEMORIES

    size: Size = 128
    """The width of its output."""
    prev_actions: HistoryLength = 0
    """How many of the previous actions it takes beside the features."""
    prev_rewards: HistoryLength = 0
    """How many of the previous rewards it takes beside the features."""

    def build(self, scope: Scope, inputs: int) -> MemoryForward:
        """Declare the memory's weights and state on `scope`, and return `forward(call, x, timeline)`.

        `inputs` is the width of `x`: the features, then any previous actions and rewards. A state of zeros
        must stand for the start of an episode.
        """
        raise NotImplementedError


MEMORIES.base = Memory
MemorySpec = Annotated[Memory, chosen_by(Memory.choose), AsDict]
