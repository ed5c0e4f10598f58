"""What a model keeps of the run that made it, so that evaluating it needs no settings again."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, SpecError
from twinrl.core.ops import Array
from twinrl.core.specs.options import Count, Fraction, Number, Options
from twinrl.logs.action_sets import ActionSets
from twinrl.logs.log import Log
from twinrl.logs.options import LogOptions

METADATA_KEY = "offline_training"
_MIN_EPISODES = 10
_HASHED_STATES = 4096


class Provenance(Options):
    log: LogOptions
    fingerprint: str
    gamma: Fraction
    temperature: Number
    holdout: Fraction
    seed: Count


def provenance_of(metadata: Mapping[str, Any]) -> Provenance | None:
    try:
        return Provenance(**metadata[METADATA_KEY]) if METADATA_KEY in metadata else None
    except (SpecError, TypeError) as error:
        raise FormatError(f"the model's record of its training is damaged: {error}") from None


def fingerprint(log: Log, version: int) -> str:
    """Return a hash that is the same for the same decisions, in whatever file format.

    Args:
        version: the reading version of the run or model whose fingerprint this one is compared with.
    """
    digest = hashlib.sha256()
    decisions, choices = log.decisions, log.choices
    has_next = decisions.next_state >= 0
    digest.update(repr([str(action) for action in log.actions]).encode())
    steps = (decisions.starts, decisions.reward, decisions.time_diff, decisions.terminal, has_next)
    for array in (*steps, choices.taken[decisions.state]):
        digest.update(array.astype(np.float64).tobytes())
    all_states = np.concatenate([decisions.state, decisions.next_state[has_next]])
    for states in np.array_split(all_states, len(all_states) // _HASHED_STATES + 1):
        for table in (log.features, *log.images.values(), choices.vectors, choices.counts):
            if table is not None:
                digest.update(np.nan_to_num(table[states]).tobytes())
        if choices.masks is not None:
            for array in _mask_arrays(choices.masks, states, version):
                digest.update(array.tobytes())
    return digest.hexdigest()


def _mask_arrays(masks: ActionSets, states: Array, version: int) -> Iterator[Array]:
    """Release 1.0 hashes whole masks. Later versions hash only the possible actions."""
    if version == 1:
        yield from (masks[states[start : start + 64]] for start in range(0, len(states), 64))
    else:
        yield from (masks.counts[states], masks.pairs(states)[1])


def split(episodes: int, holdout: float, seed: int) -> tuple[Array, Array]:
    """The episodes to learn from, and those held out: none of a very small log, else at least two."""
    held = (
        min(max(round(episodes * holdout), 2), episodes - 1) if holdout and episodes >= _MIN_EPISODES else 0
    )
    order = np.random.default_rng(seed).permutation(episodes)
    return np.sort(order[held:]), np.sort(order[:held])
