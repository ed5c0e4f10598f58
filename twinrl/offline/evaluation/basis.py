"""The features of states and actions in which the evaluator's value model is linear."""

from collections.abc import Callable, Sequence

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import FeatureScaler
from twinrl.logs.log import Log
from twinrl.numpy_backend.ops import NumpyOps
from twinrl.offline.scaling import infer_columns
from twinrl.records.log_schema import Feature

MAX_WEIGHTS = 768
_MAX_BASIS = 160
_MAX_EMBEDDING = 128
_ACTION_BASIS = 8
_SAMPLE = 20_000

Basis = Callable[[Array], Array]


def action_embedding(log: Log, rng: np.random.Generator) -> Basis:
    """From discrete actions' indices, or else from actions' features `[rows, features]`."""
    if log.choices.vectors is None:
        count = len(log.actions)
        table = (
            np.eye(count)
            if count <= _MAX_EMBEDDING
            else rng.normal(0, _MAX_EMBEDDING**-0.5, (count, _MAX_EMBEDDING))
        )
        table = _with_constant(table)
        return lambda indices: table[indices]
    pool = log.choices.vectors if log.choices.candidates is None else log.choices.candidates
    pool = pool[rng.permutation(len(pool))[:_SAMPLE]]
    scale = _scaler(log.schema.action_features, pool)
    size = min(scale(pool[:1]).shape[1] + _ACTION_BASIS, 32)
    expand = _expansion(scale(pool), size, rng, len(np.unique(pool, axis=0)) > 2)
    return lambda vectors: expand(scale(vectors))


def state_basis(log: Log, embedding_size: int, rng: np.random.Generator) -> Basis:
    """From the indices of decisions. Under a time limit, value depends on the step, so it is a feature."""
    size = max(2, min(_MAX_BASIS, MAX_WEIGHTS // embedding_size))
    state, lengths = log.decisions.state, log.lengths
    limited = lengths.max() > 1 and (lengths == lengths.max()).sum() > max(1, len(lengths) // 20)
    step = (np.arange(len(state)) - np.repeat(log.decisions.starts[:-1], lengths)) * limited
    sample = rng.permutation(len(state))[:_SAMPLE]
    scale = _scaler(log.schema.features, log.features[state[sample]])
    if not log.images and (table := _table(log.features, state, step, sample, MAX_WEIGHTS // embedding_size)):
        if log.features.shape[1] < 2 or scale(log.features[:1]).shape[1] > size:
            return table
        # A table alone shares nothing between states, so an effect of one feature would be learned cell by cell.
        return lambda rows: np.hstack([table(rows), scale(log.features[state[rows]])])
    pictures = [_projection(images, state[sample]) for images in log.images.values()]

    def inputs(rows: Array) -> Array:
        clock = [step[rows, None] / lengths.max() * 4 - 2] if limited else []
        seen = [project(state[rows]) for project in pictures]
        return np.concatenate([scale(log.features[state[rows]]), *seen, *clock], axis=1)

    expand = _expansion(inputs(sample), size, rng, True)
    return lambda rows: expand(inputs(rows))


def _with_constant(features: Array) -> Array:
    return np.concatenate([np.ones((len(features), 1)), features], axis=1)


def _scaler(features: Sequence[Feature], sample: Array) -> Basis:
    scaler, ops = FeatureScaler(infer_columns(features, sample)), NumpyOps("float64")
    return lambda raw: scaler(ops, raw.astype(np.float64)) if features else np.zeros((len(raw), 0))


def _table(features: Array, state: Array, step: Array, sample: Array, size: int) -> Basis | None:
    """A one-hot of the state, and of state and step together, if the log has few enough states to count."""

    def distinct(rows: Array) -> tuple[Array, Array]:
        return np.unique(
            _with_constant(np.nan_to_num(features[rows], nan=np.inf)), axis=0, return_inverse=True
        )

    if len(distinct(state[sample[:2000]])[0]) >= min(size, max(len(sample) // 3, 8)):
        return None
    groups = [distinct(state)[1].ravel()]
    if groups[0].max() + 1 >= size:
        return None
    if step.any():
        timed = np.unique(groups[0] * (step.max() + 1) + step, return_inverse=True)[1]
        coarse = step * min(step.max() + 1, size - groups[0].max() - 1, 32) // (step.max() + 1)
        groups.append(timed if groups[0].max() + timed.max() + 2 < size else coarse)
    eyes = [np.eye(group.max() + 1) for group in groups]
    return lambda rows: _with_constant(
        np.hstack([eye[group[rows]] for eye, group in zip(eyes, groups, strict=True)])
    )


def _projection(images: Array, sample: Array) -> Basis:
    """An image's leading principal components."""
    flat = images.reshape(len(images), -1)
    some = flat[sample[:500]].astype(np.float32)
    mean = some.mean(axis=0)
    _, spread, directions = np.linalg.svd(some - mean, full_matrices=False)
    matrix = directions[:32].T * np.sqrt(len(some)) / max(float(spread[0]), 1e-12)
    return lambda states: np.concatenate(
        [(flat[chunk] - mean) @ matrix for chunk in np.array_split(states, len(states) // 1024 + 1)]
    )


def _expansion(sample: Array, size: int, rng: np.random.Generator, curved: bool) -> Basis:
    """A constant, the inputs or their leading principal components, and random rectified mixtures of them."""
    mean, width = sample.mean(axis=0), sample.shape[1]
    linear = np.eye(width)
    if width >= size:
        linear = np.linalg.svd(sample[:2000] - mean, full_matrices=False)[2][: size - 1].T
    units = size - 1 - linear.shape[1] if curved and width else 0
    directions = rng.normal(size=(width, units))
    mixed = (sample - mean) @ directions
    # Together the mixtures weigh as much as one input, or a penalty that tames them would drown the inputs too.
    spread = np.maximum(mixed.std(axis=0), 1e-12) * np.sqrt(units)
    # Each unit bends at a state that the log holds, so that none is idle.
    bends = mixed[rng.integers(len(sample), size=units), np.arange(units)]

    def expand(inputs: Array) -> Array:
        centred = inputs - mean
        return _with_constant(
            np.hstack([centred @ linear, np.maximum(centred @ directions - bends, 0) / spread])
        )

    return expand
