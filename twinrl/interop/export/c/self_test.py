"""The vectors of an export's self-test: one short episode, and the model's answers to it."""

from typing import NamedTuple

import numpy as np

from twinrl.interop.export.reference import TOLERANCE, Reference, join_rows, next_state, sample_inputs
from twinrl.parity.measure import Arrays, error
from twinrl.parity.samples import rows_needed

_STEPS = 4
_DRAWS = 10
_MARGIN = 10
"""Another compiler and another libm round differently, so the self-test allows this many times the check's error."""


class Vectors(NamedTuple):
    """An episode's inputs and outputs, each `[steps, ...]`, and how far each output of floats may be off."""

    inputs: Arrays
    outputs: Arrays
    tolerances: dict[str, float]


def make_vectors(reference: Reference) -> Vectors:
    """Return an episode that visits every route, and in which no action hangs on rounding if that can be helped."""
    rng = np.random.default_rng(2)
    for _ in range(_DRAWS):
        inputs = _episode(reference, rng)
        if not reference.has_near_tie(inputs):
            break
    outputs = reference.outputs(inputs)
    in_float64 = reference.in_dtype("float64").outputs(inputs)
    tolerances = {}
    for name, x in outputs.items():
        if x.dtype.kind == "f":
            scale = np.abs(x[x > np.finfo(x.dtype).min]).max(initial=1)
            tolerances[name] = float(_MARGIN * max(TOLERANCE, error(in_float64[name], x)) * scale)
    return Vectors(inputs, outputs, tolerances)


def _episode(reference: Reference, rng: np.random.Generator) -> Arrays:
    """Return made-up inputs `[steps, ...]`, in which each step has the state that the one before leaves."""
    steps = max(_STEPS, rows_needed(reference.serving.plan))
    drawn = sample_inputs(reference.serving, rng, steps)
    episode = []
    state: Arrays = {}
    for step in range(steps):
        episode.append({name: x[step : step + 1] for name, x in drawn.items()} | state)
        state = next_state(reference.outputs(episode[-1]))
    return join_rows(episode)
