"""What only a call with memory has: where episodes start, where rows end, and the state."""

from collections.abc import Mapping

from twinrl.core.graph.call import Call
from twinrl.core.ops import BatchShape, Ops, Shape, Tensor, is_floating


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


def read_timeline(call: Call) -> Timeline:
    """Return the timeline that the call's `episode_start` and `lengths` describe. Either may be absent."""
    lengths = call.inputs.get("lengths")
    if lengths is not None:
        lengths = _read_lengths(call, lengths)
    start = call.inputs.get("episode_start")
    if start is not None:
        start = call.ops.cast(start, "bool")
    return Timeline(call.ops, call.batch_shape, start, lengths)


def _read_lengths(call: Call, given: Tensor) -> Tensor:
    """Return `given [B]` as ints from 0 to `T`. In a graph, `T` takes the place of a wrong one."""
    ops = call.ops
    steps = ops.asarray(call.batch_shape[1], "int")
    lengths = ops.cast(given, "int")
    bad = (lengths < 0) | (lengths > steps)
    if is_floating(given):
        bad = bad | (ops.floor(given) != given)
    call.refuse(
        ops.broadcast_to(bad[:, None], call.batch_shape),
        ops.broadcast_to(given[:, None], call.batch_shape),
        "lengths",
        "a whole number from 0 to the length of the time axis",
    )
    return ops.where(bad, steps, lengths)


def read_state(call: Call, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Return each entry of the memory's state as floats `[B, *shape]`: the caller's, or else zeros."""
    ops = call.ops
    batch = call.batch_shape[0]
    state = {}
    for key, shape in shapes.items():
        given = call.inputs.get(f"state.{key}")
        state[key] = ops.zeros((batch, *shape)) if given is None else ops.cast(given)
    if call.finite:
        one_row_per_sequence = call.with_rows((batch,), valid=None)
        for key, value in state.items():
            one_row_per_sequence.refuse_unless_finite(value, f"state[{key!r}]")
    return state
