"""What an exported file is held against: made-up inputs, and the model's own answers to them."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from twinrl import backends
from twinrl.core.execution.runtime import BuiltModel
from twinrl.core.graph.factors import Factors
from twinrl.core.model.inputs import extra_key
from twinrl.core.model.serving import Serving
from twinrl.core.ops import Array, Tensor
from twinrl.models import convert
from twinrl.parity.check import VALUE_TOLERANCE
from twinrl.parity.measure import Arrays, error
from twinrl.parity.samples import sample_field, sample_mask, sample_observations

TOLERANCE = VALUE_TOLERANCE["float32"]
_NUDGE = TOLERANCE / 4
"""How far scores are moved to find a near tie. The gap between two of them moves by half the tolerance at most."""
_NUDGES = 64


def sample_inputs(serving: Serving, rng: np.random.Generator, batch: int) -> Arrays:
    """Return `batch` rows of a file's inputs by name, for the first step of an episode."""
    plan = serving.plan
    batch_shape = (batch,)
    values = plan.observations.flatten(sample_observations(plan, rng, batch_shape))
    known = {field.name: x for field, x in zip(plan.observations.fields, values, strict=True)}
    known |= {field.name: sample_field(field, rng, batch_shape) for field in plan.actions.fields}
    for layout in plan.extra_inputs.values():
        known |= {extra_key(field): sample_field(field, rng, batch_shape) for field in layout.fields}
    known["prev_reward"] = rng.standard_normal(batch_shape)
    if any(port.key == "action_mask" for port in serving.inputs):
        # If the observation holds a mask too, this one allows all, so that a choice is left.
        allowed = sample_mask(plan.acting_head().mask.counts, rng, batch_shape, keep_first=True)
        known["action_mask"] = allowed | bool(plan.forward_pass.mask_fields)
    return as_inputs(serving, known | sample_noise(serving, rng, batch), batch)


def sample_noise(serving: Serving, rng: np.random.Generator, batch: int) -> Arrays:
    """Return `batch` rows of each of a file's noise inputs, by name."""
    return {
        name: Factors(factor.layout, [factor]).draw_noise(rng, (batch,))
        for name, factor in serving.noise.items()
    }


def as_inputs(serving: Serving, by_key: Mapping[str, Array], batch: int) -> Arrays:
    """Return a file's inputs by name and in its types, from arrays by `Port.key`. Those left out are zeros."""
    return {
        port.name: np.asarray(by_key.get(port.key, np.zeros((batch, *port.shape))), port.dtype)
        for port in serving.inputs
    }


def next_state(outputs: Arrays) -> Arrays:
    """Return the state among a file's outputs, named as the inputs of the next step."""
    return {name.removeprefix("next_"): x for name, x in outputs.items() if name.startswith("next_state_")}


def join_rows(batches: list[Arrays]) -> Arrays:
    """Return several batches of the same named arrays as one."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


class Reference:
    """The serving function, run on a model's native layers. It takes and gives arrays `[B, ...]` by name."""

    def __init__(self, serving: Serving, model: BuiltModel) -> None:
        self.serving = serving
        self._model = model
        self._runtime = backends.runtime(model)

    def in_dtype(self, dtype: str) -> "Reference":
        """Return the reference of a twin of the model that computes in `dtype`."""
        return Reference(self.serving, convert(self._model, self._runtime.name, dtype=dtype))

    def outputs(self, inputs: Arrays) -> Arrays:
        """Return what the file should give."""
        return self._in_the_file(self._all_outputs(inputs))

    def outputs_to_expect(self, inputs: Arrays, found: Arrays) -> Arrays:
        """Return `outputs`, with each near tie between actions settled as in the file's answer, `found`."""
        outputs = self._all_outputs(inputs)
        head = self.serving.plan.head
        if head is None:
            return outputs
        scores = outputs[head.scores_key]
        if head.scores_key not in found:
            return self._in_the_file(outputs | self._decide_like(found, scores, inputs))
        if error(scores, found[head.scores_key]) < math.inf:
            is_masked = scores <= self._runtime.ops.lowest
            outputs |= self._decide(np.where(is_masked, scores, found[head.scores_key]), inputs)
        return outputs

    def has_near_tie(self, inputs: Arrays) -> bool:
        """Return whether rounding could change a discrete action in any row."""
        head = self.serving.plan.head
        if head is None:
            return False
        outputs = self._all_outputs(inputs)
        nudged_scores = np.concatenate(list(self._nudged(outputs[head.scores_key])))
        decisions = self._decide(nudged_scores, join_rows([inputs] * _NUDGES))
        return bool(_rows_that_differ(decisions, join_rows([outputs] * _NUDGES)).any())

    def _in_the_file(self, outputs: Arrays) -> Arrays:
        return {name: x for name, x in outputs.items() if self.serving.gives(name)}

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        ops = self._runtime.ops
        return {name: ops.asarray(x) if x.dtype.kind == "f" else ops.tensor(x) for name, x in arrays.items()}

    def _all_outputs(self, inputs: Arrays) -> Arrays:
        runtime = self._runtime
        with runtime.exact():
            outputs = self.serving.all_outputs(runtime.ops, runtime.layers, self._tensors(inputs))
        return {name: runtime.ops.to_numpy(x) for name, x in outputs.items()}

    def _decide(self, scores: Array, inputs: Arrays) -> Arrays:
        runtime = self._runtime
        with runtime.exact():
            noise = self._tensors({name: inputs[name] for name in self.serving.noise})
            decided = self.serving.decide(runtime.ops, runtime.layers, runtime.ops.asarray(scores), noise)
        return {name: runtime.ops.to_numpy(x) for name, x in decided.items()}

    def _decide_like(self, found: Arrays, scores: Array, inputs: Arrays) -> Arrays:
        """Return the decisions for `scores`, nudged in the rows where that gives the actions in `found`."""
        decided = self._decide(scores, inputs)
        for nudged_scores in self._nudged(scores):
            differs = _rows_that_differ(decided, found)
            if not differs.any():
                break
            scores = np.where(differs[:, None], nudged_scores, scores)
            decided = self._decide(scores, inputs)
        return decided

    def _nudged(self, scores: Array) -> Iterator[Array]:
        """Yield copies of `scores [B, size]` in which each one that is not masked has moved a little."""
        rng = np.random.default_rng(0)
        allowed = scores > self._runtime.ops.lowest
        reach = _NUDGE * np.abs(scores[allowed]).max(initial=1) * allowed
        for _ in range(_NUDGES):
            yield scores + reach * rng.uniform(-1, 1, scores.shape)


def _rows_that_differ(decided: Arrays, other: Arrays) -> Array:
    """Return booleans `[B]`: true where an action in whole numbers is not the one in `other`."""
    differs = np.zeros(len(next(iter(decided.values()))), bool)
    for name, x in decided.items():
        if x.dtype.kind == "i":
            differs |= (x != other[name]).reshape(len(x), -1).any(axis=1)
    return differs
