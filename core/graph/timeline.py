"""Where episodes start and where rows end, in a batch of sequences."""

from twinrl.core.ops import BatchShape, Ops, Tensor


class Timeline:
    """The episode starts and the padding of one call to a model with memory.

    A *window* is a tensor `[B, W + T, ...]`: `W` steps remembered from earlier calls, then the `T` of this one.

    Attributes:
        batch: `B`, the number of sequences.
        steps: `T`, the length of the time axis.
        lengths: Ints `[B]`: how many steps of each sequence are real. None if all are.
        valid: Booleans `[B, T]`: true for the real steps. None if all are.
        start: Booleans `[B, T]`: true for a real step that starts an episode. None if the caller marks none.
    """

    def __init__(
        self, ops: Ops, batch_shape: BatchShape, start: Tensor | None, lengths: Tensor | None
    ) -> None:
        self.ops = ops
        self.batch, self.steps = batch_shape
        self.lengths = lengths
        self.valid = None if lengths is None else ops.arange(self.steps) < lengths[:, None]
        if start is not None and self.valid is not None:
            start = start & self.valid
        self.start = start

    def episode_numbers(self, remembered: int) -> Tensor:
        """Return `[B, remembered + T]`: how many episodes have started in this call, by each step of a window.

        Two steps of a sequence are in the same episode if their numbers are equal.
        """
        ops = self.ops
        if self.start is None:
            return ops.zeros((self.batch, remembered + self.steps))
        started = ops.cumsum(ops.cast(self.start, "int"), axis=1)
        return ops.concat([ops.zeros((self.batch, remembered), "int"), started], axis=1)

    def last_steps(self, window: Tensor, remembered: int) -> Tensor:
        """Return what the next call remembers of `window [B, remembered + T, D]`, as `[B, remembered, D]`.

        Those are the last real steps of each sequence, with zeros for steps of an episode that has ended.
        """
        ops = self.ops
        if self.start is not None:
            episodes = self.episode_numbers(remembered)
            in_last_episode = episodes == episodes[:, -1:]
            window = ops.where(in_last_episode[..., None], window, 0.0)
        if self.lengths is None:
            return window[:, -remembered:]
        window_length = ops.asarray(remembered + self.steps, "int")
        first_kept = ops.arange(self.batch) * window_length + self.lengths
        all_steps = ops.reshape(window, (-1, window.shape[-1]))
        return ops.take(all_steps, first_kept[:, None] + ops.arange(remembered))
