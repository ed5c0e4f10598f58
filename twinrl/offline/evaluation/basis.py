"""The features of states and actions in which the evaluator's value model is linear."""

from collections.abc import Callable, Sequence

import numpy as np

from twinrl.core.ops import Array
from twinrl.core.preprocessors.scale_features import FeatureScaler
from twinrl.logs import parts
from twinrl.logs.log import Log, stopped_by_time_limit
from twinrl.numpy_backend.ops import NumpyOps
from twinrl.offline.scaling import infer_columns, with_commonest
from twinrl.records.log_schema import Feature

MAX_WEIGHTS = 768
"""The size of the state basis times that of the action embedding stays near this."""
_MAX_STATE_BASIS = 160
_MAX_CATEGORIES = 512
_MAX_ONE_HOT_ACTIONS = 128
_MAX_ACTION_EMBEDDING = 32
_EXTRA_ACTION_FEATURES = 8
_IMAGE_COMPONENTS = 32
_MAX_TIME_BINS = 32

# How many rows are looked at to fit scales, to count states or find principal components, and to do so for images.
_SAMPLE = 20_000
_SMALL_SAMPLE = 2000
_IMAGE_SAMPLE = 500
_IMAGES_AT_ONCE = 1024

Basis = Callable[[Array], Array]
"""Maps `B` inputs to `[B, features]`."""


def action_embedding(log: Log, rng: np.random.Generator) -> Basis:
    """Return the function that embeds the log's actions. An embedding's first entry is the constant 1.

    It takes indices `[B]` if the actions are discrete, and else their features `[B, action features]`.
    """
    choices = log.choices
    if choices.vectors is None:
        num_actions = len(log.actions)
        if num_actions <= _MAX_ONE_HOT_ACTIONS:
            table = np.eye(num_actions)
        else:  # Random vectors of about unit length are nearly orthogonal, as one-hot ones are.
            table = rng.normal(0, _MAX_ONE_HOT_ACTIONS**-0.5, (num_actions, _MAX_ONE_HOT_ACTIONS))
        table = _with_constant(table)
        return lambda indices: table[indices]

    vectors = choices.vectors if choices.candidates is None else choices.candidates
    sample = vectors[parts.permutation(len(vectors), rng)[:_SAMPLE]]
    scale = _scaler(log.schema.action_features, sample)
    scaled_sample = scale(sample)
    size = min(scaled_sample.shape[1] + _EXTRA_ACTION_FEATURES, _MAX_ACTION_EMBEDDING)
    # A linear function can already give two distinct actions any values.
    nonlinear = len(np.unique(sample, axis=0)) > 2
    expand = _random_features(scaled_sample, size, rng, nonlinear)
    return lambda actions: expand(scale(actions))


def state_basis(log: Log, embedding_size: int, rng: np.random.Generator) -> Basis:
    """Return the function from decisions' indices `[B]` to their states' features. The first is the constant 1.

    A log of few distinct states gets a one-hot of them, and any other gets random features.

    Args:
        log: The decisions.
        embedding_size: The size of the action embedding, which limits that of the basis.
        rng: The source of the sample and of the random features.
    """
    max_size = MAX_WEIGHTS // embedding_size
    size = max(2, min(_MAX_STATE_BASIS, max_size))
    state = log.decisions.state
    lengths = log.lengths
    # Under a time limit a state's value depends on the step, so the step is a feature too.
    has_time_limit = stopped_by_time_limit(lengths) > 0
    step = log.steps() if has_time_limit else np.broadcast_to(0, len(state))
    longest = lengths.max()
    sample = parts.permutation(len(state), rng)[:_SAMPLE].copy()
    scale = _scaler(log.schema.features, log.features[state[sample]])

    one_hot = None if log.images else _one_hot_states(log.features, state, step, sample, max_size)
    if one_hot:
        if log.features.shape[1] < 2 or scale(log.features[:1]).shape[1] > size:
            return one_hot
        # A one-hot shares nothing between states, so alone it would learn one feature's effect state by state.
        return lambda rows: np.hstack([one_hot(rows), scale(log.features[state[rows]])])

    projections = [_image_projection(images, state[sample]) for images in log.images.values()]

    def inputs(rows: Array) -> Array:
        columns = [scale(log.features[state[rows]])]
        columns += [project(state[rows]) for project in projections]
        if has_time_limit:
            columns.append(step[rows, None] / longest * 4 - 2)  # From -2 to 2, like a scaled feature.
        return np.concatenate(columns, axis=1)

    expand = _random_features(inputs(sample), size, rng, nonlinear=True)
    return lambda rows: expand(inputs(rows))


def _with_constant(features: Array) -> Array:
    return np.concatenate([np.ones((len(features), 1)), features], axis=1)


def _scaler(features: Sequence[Feature], sample: Array) -> Basis:
    """Return a function that scales raw features as a model's preprocessor would, fitted to `sample`."""
    scaler = FeatureScaler(
        infer_columns([with_commonest(each, _MAX_CATEGORIES) for each in features], sample)
    )
    ops = NumpyOps("float64")
    return lambda raw: scaler(ops, raw.astype(np.float64)) if features else np.zeros((len(raw), 0))


def _one_hot_states(features: Array, state: Array, step: Array, sample: Array, max_size: int) -> Basis | None:
    """Return a one-hot of the state beside one of the time, or None if the log has too many distinct states."""

    def number_states(states: Array) -> Array:
        """Give equal states the same number, counting from 0."""
        in_parts = (features[part] for (part,) in parts.split(states, width=parts.width_of(features)))
        return parts.unique(_with_constant(np.nan_to_num(part, nan=np.inf)) for part in in_parts)[1]

    # A small sample rules out most logs cheaply.
    states_in_sample = number_states(state[sample[:_SMALL_SAMPLE]]).max() + 1
    if states_in_sample >= min(max_size, max(len(sample) // 3, 8)):
        return None
    state_ids = number_states(state)
    num_states = state_ids.max() + 1
    if num_states >= max_size:
        return None

    groupings = [state_ids]
    if step.any():
        num_steps = step.max() + 1
        _, pair_ids = parts.unique(ids * num_steps + steps for ids, steps in parts.split(state_ids, step))
        num_pairs = pair_ids.max() + 1
        if num_states + num_pairs < max_size:
            groupings.append(pair_ids)
        else:
            num_bins = min(num_steps, max_size - num_states, _MAX_TIME_BINS)
            groupings.append(parts.apply(lambda steps: steps * num_bins // num_steps, step))
    identities = [np.eye(ids.max() + 1) for ids in groupings]

    def one_hot(rows: Array) -> Array:
        columns = [identity[ids[rows]] for identity, ids in zip(identities, groupings, strict=True)]
        return _with_constant(np.hstack(columns))

    return one_hot


def _image_projection(images: Array, sample: Array) -> Basis:
    """Return the function from states' indices to the leading principal components of their images."""
    pixels = images.reshape(len(images), -1)
    sampled = pixels[sample[:_IMAGE_SAMPLE]].astype(np.float32)
    mean = sampled.mean(axis=0)
    _, singular_values, directions = np.linalg.svd(sampled - mean, full_matrices=False)
    # Scaled so that the first component has unit variance.
    matrix = directions[:_IMAGE_COMPONENTS].T * np.sqrt(len(sampled)) / max(float(singular_values[0]), 1e-12)

    def project(states: Array) -> Array:
        chunks = parts.chunks(states, _IMAGES_AT_ONCE)
        return np.concatenate([(pixels[chunk] - mean) @ matrix for chunk in chunks])

    return project


def _random_features(sample: Array, size: int, rng: np.random.Generator, nonlinear: bool) -> Basis:
    """Return a basis of up to `size` features for inputs like `sample`, `[N, inputs]`.

    It holds a constant; the inputs, or their leading principal components if they are too many; and, if
    `nonlinear`, random ReLU units in the room that is left.
    """
    mean = sample.mean(axis=0)
    num_inputs = sample.shape[1]
    if num_inputs < size:
        linear = np.eye(num_inputs)
    else:
        _, _, components = np.linalg.svd(sample[:_SMALL_SAMPLE] - mean, full_matrices=False)
        linear = components[: size - 1].T

    num_units = size - 1 - linear.shape[1] if nonlinear and num_inputs else 0
    kernel = rng.normal(size=(num_inputs, num_units))
    preactivations = (sample - mean) @ kernel
    # Together the units weigh as much as one input. Otherwise a penalty that tames them would drown the inputs.
    unit_scale = np.maximum(preactivations.std(axis=0), 1e-12) * np.sqrt(num_units)
    # Each unit's threshold lies at one of the sampled inputs, so that none is always off.
    thresholds = preactivations[rng.integers(len(sample), size=num_units), np.arange(num_units)]

    def expand(inputs: Array) -> Array:
        centred = inputs - mean
        units = np.maximum(centred @ kernel - thresholds, 0) / unit_scale
        return _with_constant(np.hstack([centred @ linear, units]))

    return expand
