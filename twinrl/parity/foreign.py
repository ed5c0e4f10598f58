"""Compare two networks of which one or both are a user's own: their outputs, and their inputs' gradients."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from twinrl import backends
from twinrl.core.errors import InputError, UnsupportedError
from twinrl.core.foreign.graph import in_order
from twinrl.core.foreign.network import Batch, ForeignNetwork
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Nest, Tensor
from twinrl.core.spaces.layout import numbers
from twinrl.parity.built_network import BuiltNetwork
from twinrl.parity.locating import Difference, Run, locate
from twinrl.parity.measure import (
    GRADIENT_TOLERANCE,
    GRADIENTS,
    OUTPUTS,
    ROUNDING_FACTOR,
    VALUE_TOLERANCE,
    Arrays,
    error,
)
from twinrl.parity.report import Comparison, ParityReport
from twinrl.parity.samples import SEQUENCE_STEPS, arrange, evenly_chosen, rows_needed, sample_observations

Network: TypeAlias = ForeignNetwork | BuiltNetwork

TOLERANCE = VALUE_TOLERANCE["float32"]
MAX_OBSERVATION_VALUES = 10_000_000
UNRELATED = 0.1
"""Among errors of this size and more, the least says nothing about which output was meant."""
_MAX_ROWS = 64
_VALUES_IN_A_BATCH = 250_000
_MAX_ROUNDING = 1e-4
_ROUNDING_TRIALS = 3
_GRADIENT_TRIALS = 3


def _as_network(model: object, argument: str, beside: object) -> Network:
    """Return one side of a comparison. `beside` is the other, which is a user's own network if `model` is not."""
    if backends.is_built(model):
        built: Any = model if hasattr(model, "twinrl_runtime") else getattr(model, "module", None)
        runtime = backends.runtime(built)
        if runtime.dtype not in VALUE_TOLERANCE:
            raise UnsupportedError(
                f"parity is defined in float32 and float64, not {runtime.dtype}. Convert the model."
            )
        other = "twin" if argument == "model" else "model"
        return BuiltNetwork(built, backends.foreign_network(beside, other).backend)
    return backends.foreign_network(model, argument)


def row_count(values_in_a_row: int) -> int:
    """Return on how many observations of that size two networks are compared."""
    if values_in_a_row > MAX_OBSERVATION_VALUES:
        raise UnsupportedError(
            f"an observation holds {values_in_a_row:,} values, over the limit of {MAX_OBSERVATION_VALUES:,}."
        )
    return int(np.clip(_VALUES_IN_A_BATCH // max(values_in_a_row, 1), 3, _MAX_ROWS))


def batch_for(plan: Plan, rng: np.random.Generator, observations: Sequence[Any] | None = None) -> Batch:
    """Return a batch of the model's observations: `[B]`, or with memory `[B, T]`. Random, if none are given."""
    layout = plan.observations
    rows = max(row_count(sum(math.prod(field.shape) for field in layout.fields)), rows_needed(plan))
    shape = (max(rows // SEQUENCE_STEPS, 2), SEQUENCE_STEPS) if plan.has_memory else (rows,)
    obs = (
        sample_observations(plan, rng, shape) if observations is None else arrange(plan, observations, shape)
    )
    return Batch([np.asarray(x, np.float32) for x in layout.flatten(obs, len(shape))], layout.nest)


def stacked(observations: Sequence[Any] | None) -> Batch:
    """Return single observations of no known space as one batch. A dict or a tuple is taken to hold parts."""
    if observations is None:
        raise InputError("observations: neither network has a space to draw from, so give a list of them.")
    first = _leaves(evenly_chosen(observations, 1)[0])
    rows = [_leaves(each) for each in evenly_chosen(observations, row_count(sum(x.size for x in first)))]
    if any([x.shape for x in row] != [x.shape for x in first] for row in rows):
        raise InputError("observations: they differ in their shapes, so they do not make one batch.")
    arrays = [np.stack(column).astype(np.float32) for column in zip(*rows, strict=True)]

    def nest(tensors: Sequence[Tensor]) -> Nest:
        remaining = iter(tensors)
        return _map_leaves(lambda _: next(remaining), observations[0])

    return Batch(arrays, nest)


def _map_leaves(function: Callable[[object], object], nest: Nest) -> Nest:
    if isinstance(nest, Mapping):
        return {key: _map_leaves(function, nest[key]) for key in sorted(nest, key=str)}
    if isinstance(nest, tuple):
        return tuple(_map_leaves(function, part) for part in nest)
    return function(nest)


def _leaves(observation: Nest) -> list[Array]:
    found: list[Array] = []
    _map_leaves(lambda leaf: found.append(numbers(leaf, "observations")), observation)
    return found


def check_foreign(
    model: object, twin: object, observations: Sequence[Any] | None, rng: np.random.Generator
) -> ParityReport:
    """Do what `check_parity` does if twinrl has not built both models."""
    a = _as_network(model, "model", twin)
    b = _as_network(twin, "twin", model)
    plan = next((each.plan for each in (a, b) if isinstance(each, BuiltNetwork)), None)
    pair = Pair(a, b, stacked(observations) if plan is None else batch_for(plan, rng, observations))
    comparisons = pair.compare_outputs(rng)
    notes = list(pair.notes)
    if all(comparison.ok for comparison in comparisons):
        try:
            comparisons.append(pair.compare_gradients(rng))
        except UnsupportedError as refusal:
            notes.append(f"Gradients were not compared: {refusal}")
    return ParityReport(tuple(comparisons), tuple(notes))


class _Output(NamedTuple):
    """The names of one output in each of two networks."""

    in_a: str
    in_b: str


class Pair:
    """Two networks and a batch.

    Args:
        a: One network, and `b` the other. At most one is a built model.
        batch: What both are given.
        wanted: If one is a built model, the output of it that the other's first must equal. Left out, it is the
            nearest of that size.

    Attributes:
        outputs: Which outputs are compared.
        notes: Sentences on those that are not.
    """

    def __init__(self, a: Network, b: Network, batch: Batch, wanted: str | None = None) -> None:
        self.a = a
        self.b = b
        self.batch = batch
        if not all(np.isfinite(x).all() for x in batch.arrays):
            raise InputError("observations: one holds a NaN or an infinity.")
        self.names = _distinct_names(a, b)
        self._results = a.run(batch), b.run(batch)
        self.notes: list[str] = []
        self.outputs = self._pair_outputs(wanted)

    def _pair_outputs(self, wanted: str | None) -> list[_Output]:
        results_a, results_b = self._results
        if isinstance(self.a, BuiltNetwork):
            nearest = self._pair_with_model(self.b.name, results_b, results_a, wanted)
            return [_Output(theirs, own) for own, theirs in nearest.items()]
        if isinstance(self.b, BuiltNetwork):
            return [
                _Output(*names)
                for names in self._pair_with_model(self.a.name, *self._results, wanted).items()
            ]
        shared = [name for name in results_a if name in results_b]
        outputs = [_Output(name, name) for name in shared] or list(map(_Output, results_a, results_b))
        for side, (network, results) in enumerate(zip(self.names, self._results, strict=True)):
            paired = [output[side] for output in outputs]
            self.notes += [
                f"{network}'s {name} has no counterpart." for name in results if name not in paired
            ]
        return outputs

    def _pair_with_model(
        self, network: str, own: Arrays, model: Arrays, wanted: str | None
    ) -> dict[str, str]:
        """Return, for each output of a user's network that has one, the nearest output of the built model."""
        pairs: dict[str, str] = {}
        for name, x in own.items():
            allowed = (
                [wanted] if wanted and not pairs else [key for key in model if key not in pairs.values()]
            )
            fitting = [key for key in allowed if _fits(model[key], x)]
            if fitting:
                errors = [error(*_aligned(model[key], x)) for key in fitting]
                pairs[name] = fitting[int(np.argmin(np.clip(errors, TOLERANCE, UNRELATED)))]
            else:
                self.notes.append(f"{network}'s {name}, of shape {x.shape}, has no counterpart.")
        if not pairs or (wanted and next(iter(own)) not in pairs):
            given = ", ".join(f"{x.shape}" for x in own.values())
            expected = ", ".join(f"{key} {model[key].shape}" for key in ([wanted] if wanted else model))
            raise InputError(f"{network} gives the shape {given}, but the model gives {expected}.")
        return pairs

    def compare_outputs(self, rng: np.random.Generator) -> list[Comparison]:
        """Return one comparison; and a second, if the outputs hide a layer that surely differs."""
        size, ok = self.output_error(rng)
        difference = self.locate()
        outputs = self._comparison(OUTPUTS, size, TOLERANCE, ok, difference)
        if ok and difference.is_certain:
            return [outputs, self._comparison("layers", difference.error, TOLERANCE, False, difference)]
        return [outputs]

    def output_error(self, rng: np.random.Generator) -> tuple[float, bool]:
        """Return the worst error, and whether each is within the tolerance or within the networks' own rounding."""
        results_a, results_b = self._results
        errors = {each: error(*_aligned(results_a[each.in_a], results_b[each.in_b])) for each in self.outputs}
        worst = max(errors.values())
        if worst <= TOLERANCE or not math.isfinite(worst):
            return worst, worst <= TOLERANCE
        rounding = self._rounding(rng)
        return worst, all(errors[each] <= max(TOLERANCE, ROUNDING_FACTOR * rounding[each]) for each in errors)

    def _rounding(self, rng: np.random.Generator) -> dict[_Output, float]:
        """Return how far each output moves, in both networks, when inputs move by the last bit of a float32."""
        moved = [dict.fromkeys(self.outputs, 0.0) for _ in range(2)]
        for _ in range(_ROUNDING_TRIALS):
            arrays = [
                np.where(rng.random(x.shape) < 0.5, np.nextafter(x, 2 * x), x) if is_real else x
                for x, is_real in zip(self.batch.arrays, self._real_valued(), strict=True)
            ]
            for side, network in enumerate((self.a, self.b)):
                results = network.run(self.batch._replace(arrays=arrays))
                for each in self.outputs:
                    size = error(self._results[side][each[side]], results[each[side]])
                    moved[side][each] = max(moved[side][each], size)
        # An output that moves further than rounding can move it is random, or jumps. That excuses nothing.
        least = {each: min(moved[0][each], moved[1][each]) for each in self.outputs}
        return {each: size if size <= _MAX_ROUNDING else 0.0 for each, size in least.items()}

    def _real_valued(self) -> list[bool]:
        """Return, for each array of the batch, whether the networks take any number there, and not only indices."""
        built = next((each for each in (self.a, self.b) if isinstance(each, BuiltNetwork)), None)
        if built is None:
            return [True] * len(self.batch.arrays)
        has_embedding = any(each.kind == "embedding" for each in built.plan.primitives.values())
        fields = built.plan.observations.fields
        return [
            field.dtype.kind == "f" or not (field.discrete or field.binary or has_embedding)
            for field in fields
        ]

    def locate(self) -> Difference:
        """Return the first layer that differs, if any does."""
        try:
            runs = [self._run(side) for side in range(2)]
        except UnsupportedError as refusal:
            return Difference("the output", f"The layers could not be compared: {refusal}")
        # A built model may have more layers, such as a value's, so the search follows the user's network.
        return locate(*reversed(runs)) if isinstance(self.a, BuiltNetwork) else locate(*runs)

    def _run(self, side: int) -> Run:
        network = (self.a, self.b)[side]
        if isinstance(network, BuiltNetwork):
            return Run(self.names[side], network.layers(self.batch))
        outputs = network.record(self.batch)
        return Run(self.names[side], in_order(outputs[each[side]] for each in self.outputs))

    def compare_gradients(self, rng: np.random.Generator) -> Comparison:
        """Compare the gradients of a random sum of the outputs, with respect to the observations.

        On a kink, such as a ReLU at 0 or a tie in a maximum, two right gradients may differ. So a row that misses
        is tried again close by, and counts only if it always misses.
        """
        tolerance = GRADIENT_TOLERANCE["float32"]
        row_errors = self._gradient_errors(self.batch)
        for _ in range(_GRADIENT_TRIALS):
            if row_errors.max() <= tolerance:
                break
            arrays = [
                (x + rng.uniform(0, 1e-3, x.shape) * (x.std() or 1)).astype(np.float32) if is_real else x
                for x, is_real in zip(self.batch.arrays, self._real_valued(), strict=True)
            ]
            row_errors = np.minimum(row_errors, self._gradient_errors(self.batch._replace(arrays=arrays)))
        size = float(row_errors.max())
        difference = Difference(
            "the gradient with respect to the input",
            "The outputs agree, so one network stops a gradient or has a gradient of its own.",
        )
        return self._comparison(GRADIENTS, size, tolerance, size <= tolerance, difference)

    def _gradient_errors(self, batch: Batch) -> Array:
        """Return the error of each row's gradient."""
        coefficients: list[Arrays] = [{}, {}]
        for each in self.outputs:
            results = [self._results[side][each[side]] for side in range(2)]
            if all(x.dtype.kind == "f" for x in results):
                drawn = np.random.default_rng(zlib.crc32(each.in_a.encode())).standard_normal(results[0].size)
                drawn[_is_masked(results[0]).ravel() | _is_masked(results[1]).ravel()] = 0
                for side in range(2):
                    coefficients[side][each[side]] = drawn.reshape(results[side].shape).astype(np.float32)
        if not coefficients[0]:
            raise UnsupportedError("no output holds floats.")
        rows = len(batch.arrays[0])
        row_errors = np.zeros(rows)
        gradients = self.a.gradients(batch, coefficients[0]), self.b.gradients(batch, coefficients[1])
        for x, first, second in zip(batch.arrays, *gradients, strict=True):
            # A pixel's gradient is tiny, so it is measured by what a change of the whole observation would do.
            unit = np.abs(x).max(initial=1) * math.sqrt(x.size / rows)
            gaps = np.abs(first - second).reshape(rows, -1).max(axis=1) * unit
            row_errors = np.maximum(row_errors, gaps / max(1, np.abs(first).max() * unit))
        return np.where(np.isnan(row_errors), np.inf, row_errors)

    def _comparison(
        self, quantity: str, size: float, tolerance: float, ok: bool, difference: Difference
    ) -> Comparison:
        where, cause = ("", "") if ok else (difference.where, difference.cause)
        pair = " vs ".join(self.names)
        return Comparison(pair, "their own", "evaluation", quantity, size, tolerance, ok, None, where, cause)


def _distinct_names(a: Network, b: Network) -> tuple[str, str]:
    if a.name != b.name or isinstance(a, BuiltNetwork) or isinstance(b, BuiltNetwork):
        return a.name, b.name
    if a.backend != b.backend:
        return f"the {a.backend} {a.name}", f"the {b.backend} {b.name}"
    return f"the first {a.name}", f"the second {b.name}"


def _fits(a: Array, b: Array) -> bool:
    """Return whether two outputs have the same rows, and as many values in each."""
    return a.size == b.size and a.shape[:1] == b.shape[:1] and a.dtype.kind == b.dtype.kind


def _is_masked(x: Array) -> Array:
    return np.asarray(x <= np.finfo(x.dtype).min / 2) if x.dtype.kind == "f" else np.zeros(x.shape, bool)


def _aligned(a: Array, b: Array) -> tuple[Array, Array]:
    """Return two outputs in one shape, if they fit, and with zeros where both are masked."""
    if not _fits(a, b):
        return a, b
    b = b.reshape(a.shape)
    masked = _is_masked(a) & _is_masked(b)
    return np.where(masked, 0, a), np.where(masked, 0, b)
