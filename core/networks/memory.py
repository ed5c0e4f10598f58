"""Memory: what every kind shares, the previous actions and rewards, and LSTM and GRU."""

from collections.abc import Callable
from typing import Annotated, ClassVar

from pydantic import Field

from twinrl.core.networks import leaves
from twinrl.core.networks.call import Call
from twinrl.core.networks.initializers import UNIT, Init
from twinrl.core.networks.scope import Scope
from twinrl.core.networks.timeline import Timeline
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


class History:
    """The previous actions, then the previous rewards, each newest first; zeros before the episode's start."""

    def __init__(self, scope: Scope, memory: Memory, action_width: int) -> None:
        kinds = (("actions", memory.prev_actions, action_width), ("rewards", memory.prev_rewards, 1))
        self.width = sum(count * width for _, count, width in kinds)
        # A zero here makes the initial state the start of an episode, whether or not the caller marks it.
        self.started = scope.state("started", ()) if self.width else ""
        self.parts = [
            (name, count - 1, scope.state(name, (count - 1, width)) if count > 1 else "")
            for name, count, width in kinds
            if count
        ]

    def known(self, call: Call, time: Timeline) -> Tensor:
        """Bools `[B * T]`: the real steps that have a step before them in their episode."""
        ops = call.ops
        first = (call.state[self.started][:, None] == 0) & (ops.arange(time.steps) == 0)
        known = ~first if time.start is None else ~(first | time.start)
        return ops.reshape(known if time.valid is None else known & time.valid, (-1,))

    def __call__(self, call: Call, latest: dict[str, Tensor], time: Timeline) -> list[Tensor]:
        """`latest` holds, by kind, the encoded `[B, T, width]` from just before each step: zeros unless `known`."""
        ops, started = call.ops, call.state[self.started]
        call.state[self.started] = (
            ops.zeros((time.batch,)) + 1
            if time.lengths is None
            else ops.where(time.lengths > 0, 1.0, started)
        )
        columns = []
        for name, older, key in self.parts:
            now = latest[name]
            columns.append(now)
            if older:
                window, episodes = ops.concat([call.state[key], now], 1), time.episodes(older)
                for lag in range(1, older + 1):
                    same = episodes[:, older - lag : -lag] == episodes[:, older:]
                    columns.append(ops.where(same[..., None], window[:, older - lag : -lag], 0.0))
                call.state[key] = time.remember(window, older)
        return columns


class _Recurrent(Memory):
    leaf: ClassVar[type[leaves.Recurrent]]

    layers: Depth = 1
    init: Init = UNIT

    def build(self, scope: Scope, inputs: int) -> Remember:
        keys = [scope.state(name, (self.layers, self.size)) for name in self.leaf.states]
        cells = [
            scope.child("layers", index).add(
                self.leaf(self.size if index else inputs, self.size, self.init), (self.size,)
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


@MEMORIES.ships("lstm")
class Lstm(_Recurrent):
    leaf = leaves.Lstm


@MEMORIES.ships("gru")
class Gru(_Recurrent):
    leaf = leaves.Gru
