"""Experience replay in preallocated arrays."""

from twinrl.training.replay.buffer import Replay, Sequences, Transitions

__all__ = ["Replay", "Sequences", "Transitions"]
