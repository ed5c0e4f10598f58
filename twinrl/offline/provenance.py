"""What a model keeps of the run that made it, so that evaluating it needs no settings again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrl.core.errors import FormatError, SpecError
from twinrl.core.ops import Array
from twinrl.core.specs.options import Count, Fraction, Number, Options
from twinrl.offline.logs.log import Log
from twinrl.offline.logs.options import LogOptions

METADATA_KEY = "offline_training"
_MIN_EPISODES = 10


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


def fingerprint(log: Log) -> str:
    """The same for the same decisions, in whatever file format."""
    digest, decisions = hashlib.sha256(), log.decisions
    for array in (decisions.starts, decisions.reward, log.choices.taken[decisions.state]):
        digest.update(array.astype(np.float64).tobytes())
    for states in np.array_split(decisions.state, len(decisions.state) // 65_536 + 1):
        digest.update(np.nan_to_num(log.features[states]).tobytes())
    return digest.hexdigest()


def split(episodes: int, holdout: float, seed: int) -> tuple[Array, Array]:
    """The episodes to learn from, and those held out: none of a very small log, else at least two."""
    held = (
        min(max(round(episodes * holdout), 2), episodes - 1) if holdout and episodes >= _MIN_EPISODES else 0
    )
    order = np.random.default_rng(seed).permutation(episodes)
    return np.sort(order[held:]), np.sort(order[:held])
