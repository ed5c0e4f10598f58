"""Experience replay in preallocated arrays."""

from twinrl.replay.buffer import Replay, Sequences, Transitions

__all__ = ["Replay", "Sequences", "Transitions"]
