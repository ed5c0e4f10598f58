"""Run torch's fused LSTM and GRU kernels on sequences in which episodes start, and rows end, anywhere.

The kernels cannot reset inside a sequence, so each segment between two starts becomes a sequence of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from twinrl.core.errors import UnsupportedError
from twinrl.core.ops import Array, Carry, Tensor
from twinrl.torch_backend import compat


class _Segments(NamedTuple):
    """The stretches of steps that no episode's start interrupts, longest first. Each array is `[segments]`."""

    rows: Array
    first_steps: Array
    lengths: Array


def run_fused(
    weights: Sequence[Tensor], x: Tensor, state: Carry, start: Tensor | None, valid: Tensor | None
) -> tuple[Tensor, Carry]:
    """Return the outputs `[B, T, size]` and the final state, as `primitives.Recurrent` defines them.

    Args:
        weights: The two kernels and the two biases, in torch's layout.
        x: The inputs, `[B, T, in]`.
        state: `(h, c)` for an LSTM or `(h,)` for a GRU, each `[B, size]`.
        start: Booleans `[B, T]`, true where an episode starts.
        valid: Booleans `[B, T]`, false for the padding at the end of a row.
    """
    if compat.is_fake(x):
        raise UnsupportedError("torch's LSTM and GRU kernels are called anew for each batch's episode starts")
    batch, steps = x.shape[:2]
    starts = np.zeros((batch, steps), bool) if start is None else start.numpy(force=True)
    lengths = np.full(batch, steps) if valid is None else valid.numpy(force=True).sum(1)
    if start is not None and starts[:, 0].any():
        state = tuple(torch.where(start[:, :1], 0.0, part) for part in state)
    if not starts[:, 1:].any() and lengths.min() == steps:
        return _run_kernel(weights, (x,), state)
    if not lengths.any():
        return state[0][:, None].expand(batch, steps, -1), state
    return _run_packed(weights, x, state, _find_segments(starts, lengths))


def _run_kernel(weights: Sequence[Tensor], data: tuple[Tensor, ...], state: Carry) -> tuple[Tensor, Carry]:
    """`data` is `(x,)`, or a packed sequence: its steps, and how many segments each time step holds."""
    is_lstm = len(state) == 2
    hidden = [part[None].contiguous() for part in state]
    has_biases, layer_count, dropout, bidirectional = True, 1, 0.0, False
    # cuDNN keeps what the gradient needs only in training mode, which changes nothing else here.
    training = torch.is_grad_enabled()
    batch_first = (True,) if len(data) == 1 else ()
    settings = (has_biases, layer_count, dropout, training, bidirectional, *batch_first)
    kernel = compat.recurrent_kernel(is_lstm)
    y, *final_state = kernel(*data, hidden if is_lstm else hidden[0], list(weights), *settings)
    return y, tuple(part[0] for part in final_state)


def _find_segments(starts: Array, row_lengths: Array) -> _Segments:
    opens_segment = starts.copy()
    opens_segment[:, 0] = row_lengths > 0
    rows, first_steps = np.nonzero(opens_segment)
    is_last_of_row = np.append(rows[1:] != rows[:-1], True)
    ends = np.where(is_last_of_row, row_lengths[rows], np.roll(first_steps, -1))
    lengths = ends - first_steps
    order = np.argsort(-lengths, kind="stable")
    return _Segments(rows[order], first_steps[order], lengths[order])


def _run_packed(
    weights: Sequence[Tensor], x: Tensor, state: Carry, segments: _Segments
) -> tuple[Tensor, Carry]:
    batch, steps, width = x.shape
    rows, first_steps, lengths = segments

    def take(source: Tensor, index: Array) -> Tensor:
        return source.index_select(0, torch.as_tensor(index, device=x.device))

    # Pack the segments time step by time step. `positions` says where each packed step is in the flat `[B * T]`.
    time = np.arange(lengths[0])[:, None]
    is_running = time < lengths
    positions = (rows * steps + first_steps + time)[is_running]
    packed = take(x.reshape(-1, width), positions)
    batch_sizes = torch.as_tensor(is_running.sum(1), device="cpu")  # The kernel reads them on the host.

    starts_episode = torch.as_tensor(first_steps > 0, device=x.device)[:, None]
    initial_state = tuple(torch.where(starts_episode, 0.0, take(part, rows)) for part in state)
    y, segment_states = _run_kernel(weights, (packed, batch_sizes), initial_state)

    # A row ends in the state of its last segment, or keeps its own if it has none.
    state_index = len(rows) + np.arange(batch)
    by_time = np.argsort(first_steps, kind="stable")
    state_index[rows[by_time]] = by_time
    state = tuple(
        take(torch.cat([new, old]), state_index) for new, old in zip(segment_states, state, strict=True)
    )

    # A real step takes its packed output, and padding repeats the row's final one.
    output_index = np.repeat(len(positions) + np.arange(batch), steps)
    output_index[positions] = np.arange(len(positions))
    outputs = take(torch.cat([y, state[0]]), output_index)
    return outputs.reshape(batch, steps, -1), state
