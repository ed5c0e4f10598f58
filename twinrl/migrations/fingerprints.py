"""Recognises a log by the fingerprint that release 1.0 saved. A hash cannot be rewritten without its log."""

import hashlib
from typing import Any

import numpy as np

MARK = "1.0:"
"""Put before a fingerprint that release 1.0 may have saved, as its file is opened."""
_STATES_AT_ONCE = 4096


def upgrade_fingerprint(saved: str, log: Any, fingerprint: str) -> str:
    """Return `fingerprint`, which is today's of this `Log`, if `saved` is an old one of the same. Else `saved`."""
    unmarked = saved.removeprefix(MARK)
    return fingerprint if unmarked not in (saved, fingerprint) and unmarked == _hash(log) else unmarked


def _hash(log: Any) -> str:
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
    return digest.hexdigest()
