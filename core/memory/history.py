"""The previous actions and rewards that a memory takes beside the features."""

from twinrl.core.graph.call import Call
from twinrl.core.graph.memory import Memory
from twinrl.core.graph.scope import Scope
from twinrl.core.graph.timeline import Timeline
from twinrl.core.ops import Tensor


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
