"""The base class of memories, which carry a state from step to step."""

from collections.abc import Callable, Mapping
from typing import Annotated, TypeAlias

from pydantic import Field

from twinrl.core.errors import SpecError
from twinrl.core.graph.call import Call
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.stepping import ScannedStep, Step
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Shape, Tensor
from twinrl.core.specs.options import Count, Size
from twinrl.core.specs.registry import AsDict, Piece, Registry, chosen_by

BuiltMemory: TypeAlias = tuple[Step, Mapping[str, Shape]]
"""`step(call, x, state)`, and the shape of one row of each entry of the state, by name."""
MemoryForward: TypeAlias = Callable[[Call, Tensor, Timeline], Tensor]
"""Maps sequences `x [B, T, inputs]` to `[B, T, size]`, and puts the next state in `call.state`."""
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
    scale_actions: bool = False
    """Whether a previous action with finite bounds is scaled from them to [-1, 1]."""
    clip_actions: bool = True
    """Whether a previous action is the one that the environment got. If not, it is as drawn, even beyond its bounds."""

    def build(self, scope: Scope, inputs: int) -> BuiltMemory:
        """Declare the memory's weights on `scope`, for one step `x [B, inputs]`.

        `x` holds the features, and then any previous actions and rewards.

        Returns:
            `step(call, x, state)`, which gives the output `[B, size]` and the next state; and the shape of one
            row of each entry of the state, by name. A state is a dict of floats, all zeros when an episode starts.
        """
        raise SpecError(f"{self.__class__.__name__} has no `build` method.")

    def build_sequences(self, scope: Scope, inputs: int) -> MemoryForward:
        """Return the memory over whole sequences: the step that `build` gives, run along time.

        A built-in memory overrides this, since it has a faster way.
        """
        return ScannedStep(scope, self, self.build(scope, inputs), self.size)


MEMORIES.base = Memory
MemorySpec = Annotated[Memory, chosen_by(Memory.choose), AsDict]
