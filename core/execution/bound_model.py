"""A model as an update sees it: a pure function of given weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from twinrl.core.execution.engine import Tensors
from twinrl.core.execution.observations import BURN_IN, STATE, flat_inputs, merge_steps
from twinrl.core.graph.action_distribution import ActionDistribution
from twinrl.core.graph.call import BoundLayers
from twinrl.core.learning.packing import members
from twinrl.core.model.inputs import OUTPUT_ROWS, Inputs, gather_extra
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor

LayerNoise: TypeAlias = Callable[[Plan, Tensors], Tensors]
"""`noise(plan, obs)`: the random inputs of dropout and noisy layers, for one call of a model."""


@dataclass(frozen=True)
class BoundModel:
    """A network with its weights. It takes a batch's `obs` or `next_obs`, with or without a memory of its own."""

    ops: Ops
    plan: Plan
    layers: BoundLayers
    noise: LayerNoise | None = None
    """With it, the model is in training mode."""
    acts: bool = True
    """Whether it is the policy. A batch's stored memory is the policy's, so any other network starts with none."""
    _calls: dict[tuple[object, ...], tuple[object, dict[str, Any]]] = field(default_factory=dict, init=False)

    def __call__(self, obs: Tensors, **head_inputs: Any) -> dict[str, Any]:
        """Return the model's outputs for a batch's `obs` or `next_obs`. A critic also takes `action=`.

        The same call is worked out only once, unless it draws noise. So a loss that extends another costs no
        second pass.
        """
        inputs = flat_inputs(self.plan, obs)
        key = tuple((name, id(x)) for name, x in (*inputs.items(), *head_inputs.items()))
        if key not in self._calls or (self.noise is not None and self.plan.noise):
            arguments = (dict(inputs), head_inputs)  # Kept, so that their ids stay theirs.
            self._calls[key] = arguments, self._outputs(inputs, head_inputs)
        return dict(self._calls[key][1])

    def distribution(self, outputs: Tensors) -> ActionDistribution:
        """Return the action distribution that `outputs` stand for."""
        return self.plan.distribution(self.ops, self.layers, outputs)

    def _outputs(self, inputs: Inputs, head_inputs: dict[str, Any]) -> dict[str, Any]:
        burn_in = members(BURN_IN, inputs)
        state = {name: x for name, x in inputs.items() if name.startswith(STATE)}
        inputs = {name: x for name, x in inputs.items() if name not in state and not name.startswith(BURN_IN)}
        if not self.plan.has_memory and "episode_start" in inputs:
            return self._step_by_step(inputs, head_inputs)
        if not self.acts:
            state = {}
        if burn_in:
            state = self._warmed_up(burn_in | state)
        inputs |= state
        if head_inputs:
            inputs |= self.plan.head_inputs(self.ops, inputs, **head_inputs)
        return self._forward(inputs)

    def _forward(self, inputs: Inputs) -> dict[str, Any]:
        if self.noise is not None:
            inputs |= self.noise(self.plan, inputs)
        outputs = self.plan.forward(self.ops, self.layers, inputs, training=self.noise is not None)
        if OUTPUT_ROWS in inputs:  # It is that after the whole window, and not after these rows.
            del outputs["state"]
        return outputs

    def _warmed_up(self, burn_in: Inputs) -> Inputs:
        """Return the memory after these steps, as inputs. No gradient flows through it."""
        state = self.plan.forward_pass.next_state(self.ops, self.layers, burn_in)
        return {STATE + key: self.ops.stop_gradient(x) for key, x in state.items()}

    def _step_by_step(self, sequences: Inputs, head_inputs: dict[str, Any]) -> dict[str, Any]:
        """Run a model that has no memory on each step of `sequences [B, T]`."""
        ops = self.ops
        rows = sequences.pop(OUTPUT_ROWS, None)
        shape = tuple((sequences["episode_start"] if rows is None else rows).shape)
        if rows is not None:
            sequences = {name: ops.take(merge_steps(ops, x), rows) for name, x in sequences.items()}
        sequences |= gather_extra(self.plan.extra_inputs, ops, shape, head_inputs)
        outputs = self._forward({name: merge_steps(ops, x) for name, x in sequences.items()})
        return {name: ops.reshape(x, (*shape, *x.shape[1:])) for name, x in outputs.items()}


class Copies(NamedTuple):
    """Models of one spec that share no weights, such as twin critics."""

    models: Sequence[BoundModel]

    def __call__(self, obs: Tensors, **head_inputs: Any) -> dict[str, Tensor]:
        """Return each output with a last axis that runs over the copies. In `action_values`, that is the ensemble's."""
        ops = self.models[0].ops
        each = [model(obs, **head_inputs) for model in self.models]
        names = [name for name in each[0] if name not in ("state", "action_mask")]
        joined = {name: [outputs[name] for outputs in each] for name in names}
        return {
            name: ops.concat(xs) if name == "action_values" else ops.stack(xs, len(xs[0].shape))
            for name, xs in joined.items()
        }
