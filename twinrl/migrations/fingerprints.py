"""Recognises a log by the fingerprint that release 1.0 saved. A hash cannot be rewritten without its log."""

import hashlib
from typing import Any

import numpy as np

_STATES_AT_ONCE = 4096


def is_old_fingerprint_of(log: Any, saved: str) -> bool:
    """Return whether release 1.0 would have saved this fingerprint for the decisions of `log`, a `Log`."""
    decisions, choices = log.decisions, log.choices
    has_next = decisions.next_state >= 0
    digest = hashlib.sha256(repr([str(action) for action in log.actions]).encode())
    steps = (decisions.starts, decisions.reward, decisions.time_diff, decisions.terminal, has_next)
    for array in (*steps, choices.taken[decisions.state]):
        digest.update(array.astype(np.float64).tobytes())
    all_states = np.concatenate([decisions.state, decisions.next_state[has_next]])
    for states in np.array_split(all_states, len(all_states) // _STATES_AT_ONCE + 1):
        for table in (log.features, *log.images.values(), choices.vectors, choices.counts, choices.masks):
            if table is not None:
                digest.update(np.nan_to_num(table[states]).tobytes())
    return digest.hexdigest() == saved
