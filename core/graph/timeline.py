"""Where episodes start and rows end in a batch of sequences."""

from typing import Any

from twinrl.core.ops import Ops, Tensor


class Timeline:
    """`start [B, T]` marks first steps; `lengths [B]` counts the real ones. Either may be None.

    A *window* is `[B, W + T, ...]`: `W` remembered steps, then this call's.
    """

    def __init__(
        self, ops: Ops, batch_shape: tuple[Any, ...], start: Tensor | None, lengths: Tensor | None
    ) -> None:
        self.ops, (self.batch, self.steps), self.lengths = ops, batch_shape, lengths
        self.valid = None if lengths is None else ops.arange(self.steps) < lengths[:, None]
        self.start = start if start is None or self.valid is None else start & self.valid

    def episodes(self, remembered: int) -> Tensor:
        """For each place of a window, how many episodes have started by then; 0 for remembered steps."""
        ops = self.ops
        if self.start is None:
            return ops.zeros((self.batch, remembered + self.steps))
        started = ops.cumsum(ops.cast(self.start, "int"), 1)
        return ops.concat([ops.zeros((self.batch, remembered), "int"), started], 1)

    def remember(self, window: Tensor, remembered: int) -> Tensor:
        """The last `remembered` real steps of `window [B, W + T, D]`, with zeros for those of past episodes."""
        ops = self.ops
        if self.start is not None:
            episodes = self.episodes(remembered)
            window = ops.where((episodes == episodes[:, -1:])[..., None], window, 0.0)
        if self.lengths is None:
            return window[:, -remembered:]
        width = ops.asarray(remembered + self.steps, "int")
        first = ops.arange(self.batch) * width + self.lengths
        return ops.take(ops.reshape(window, (-1, window.shape[-1])), first[:, None] + ops.arange(remembered))
