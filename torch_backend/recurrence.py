"""Run torch's fused LSTM and GRU kernels on sequences in which episodes start, and rows end, anywhere.

The kernels cannot reset inside a sequence, so each run of steps between starts becomes a sequence of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch

from twinrl.core.ops import Array, Carry, Tensor
from twinrl.torch_backend import compat


def run_fused(
    weights: Sequence[Tensor], x: Tensor, state: Carry, start: Tensor | None, valid: Tensor | None
) -> tuple[Tensor, Carry]:
    """As `leaves.Recurrent`, with `weights` in torch's layout. Two state tensors mean an LSTM."""
    batch, steps = x.shape[:2]
    starts = np.zeros((batch, steps), bool) if start is None else start.numpy(force=True)
    lengths = np.full(batch, steps) if valid is None else valid.numpy(force=True).sum(1)
    if start is not None and starts[:, 0].any():
        state = tuple(torch.where(start[:, :1], 0.0, part) for part in state)
    if not starts[:, 1:].any() and lengths.min() == steps:
        return _kernel(weights, (x,), state)
    if not lengths.any():
        return state[0][:, None].expand(batch, steps, -1), state
    return _run_packed(weights, x, state, *_runs(starts, lengths))


def _kernel(weights: Sequence[Tensor], data: tuple[Tensor, ...], state: Carry) -> tuple[Tensor, Carry]:
    hidden = [part[None].contiguous() for part in state]
    is_lstm = len(state) == 2
    kernel = compat.recurrent_kernel(is_lstm)
    hx = hidden if is_lstm else hidden[0]
    batch_first = (True,) if len(data) == 1 else ()
    # cuDNN keeps what the gradient needs only in training mode, which changes nothing else here.
    y, *ends = kernel(*data, hx, list(weights), True, 1, 0.0, torch.is_grad_enabled(), False, *batch_first)
    return y, tuple(end[0] for end in ends)


def _runs(starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The row, first step and length of each run, longest first."""
    opens = starts.copy()
    opens[:, 0] = lengths > 0
    rows, firsts = np.nonzero(opens)
    last_in_row = np.append(rows[1:] != rows[:-1], True)
    sizes = np.where(last_in_row, lengths[rows], np.roll(firsts, -1)) - firsts
    order = np.argsort(-sizes, kind="stable")
    return rows[order], firsts[order], sizes[order]


def _run_packed(
    weights: Sequence[Tensor], x: Tensor, state: Carry, rows: Array, firsts: Array, sizes: Array
) -> tuple[Tensor, Carry]:
    batch, steps, width = x.shape

    def pick(source: Tensor, index: Array) -> Tensor:
        return source.index_select(0, torch.as_tensor(index, device=x.device))

    alive = np.arange(sizes[0])[:, None] < sizes
    places = (rows * steps + firsts + np.arange(sizes[0])[:, None])[alive]
    fresh = torch.as_tensor(firsts > 0, device=x.device)[:, None]
    begin = tuple(torch.where(fresh, 0.0, pick(part, rows)) for part in state)
    batch_sizes = torch.as_tensor(alive.sum(1), device="cpu")  # The kernel reads them on the host.
    y, ends = _kernel(weights, (pick(x.reshape(-1, width), places), batch_sizes), begin)

    # A row ends in the state of its last run, or keeps its own if it has none; padding repeats that state.
    last = len(rows) + np.arange(batch)
    by_time = np.argsort(firsts, kind="stable")
    last[rows[by_time]] = by_time
    state = tuple(pick(torch.cat([end, old]), last) for end, old in zip(ends, state, strict=True))
    source = np.repeat(len(places) + np.arange(batch), steps)
    source[places] = np.arange(len(places))
    return pick(torch.cat([y, state[0]]), source).reshape(batch, steps, -1), state
