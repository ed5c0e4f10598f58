"""A batch's `obs` and `next_obs` inside an update: a network's inputs, whose parts a loss can read by name.

With memory they hold sequences `[B, T]`, and may have two further kinds of entry:

- under `BURN_IN`, the steps that come before those sequences, which only warm a memory up;
- `OUTPUT_ROWS`, which says at which of the steps the batch's own rows are.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from twinrl.core.errors import InputError, InputTypeError, SpecError, suggest
from twinrl.core.execution.engine import Tensors
from twinrl.core.model.inputs import OUTPUT_ROWS
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Ops, Tensor
from twinrl.core.spaces import tree

BURN_IN = "burn_in"
STATE = "state."
"""The prefix of the policy's stored memory, `[B, ...]`."""
_OTHER_INPUTS = ("action", "action_mask", "episode_start", "prev_reward")


class BatchObservations(dict[str, Tensor]):
    """Its items are a model's flat inputs. Indexing gives a part of the observation, for the batch's rows."""

    def __init__(self, ops: Ops, plan: Plan, inputs: Tensors) -> None:
        super().__init__(inputs)
        self._ops = ops
        self._plan = plan

    def __getitem__(self, name: Any) -> Any:
        inputs = dict(self.items())
        layout = self._plan.observations
        try:
            path, _ = tree.find(self._plan.observation_space, name)
        except SpecError:
            if name not in inputs:
                known = [field.name.removeprefix("obs.") for field in layout.fields]
                raise InputError(f"the observation has no part {name!r}. {suggest(name, known)}") from None
            return self._at_rows(name, inputs)
        if not any(tree.is_inside(field.path, path) for field in layout.fields):
            raise InputError(
                f"the model ignores {tree.dotted('obs', path)}, so no batch holds it. To hide it from the policy "
                "alone, list it under the model's `privileged`."
            )
        fields = [
            self._at_rows(f.name, inputs) if tree.is_inside(f.path, path) else None for f in layout.fields
        ]
        return tree.get(layout.nest(fields), path)

    def get(self, name: Any, default: Any = None) -> Any:
        with contextlib.suppress(InputError):
            return self[name]
        return default

    def _at_rows(self, name: str, inputs: Tensors) -> Tensor:
        x = inputs[name]
        if OUTPUT_ROWS not in inputs or name == OUTPUT_ROWS or name.startswith(STATE):
            return x
        return self._ops.take(merge_steps(self._ops, x), inputs[OUTPUT_ROWS])


def merge_steps(ops: Ops, x: Tensor) -> Tensor:
    """Return `x [B, T, ...]` as `[B * T, ...]`."""
    return ops.reshape(x, (-1, *x.shape[2:]))


def flat_inputs(plan: Plan, obs: Tensors) -> dict[str, Tensor]:
    """Return a fresh dict of the inputs in `obs`. A part that is there by its name in the space replaces its own."""
    if not isinstance(obs, Mapping):
        raise InputTypeError("a network takes the batch's `obs` or `next_obs`, as they are.")
    inputs = dict(obs.items())
    for field in plan.observations.fields:
        name = field.name.removeprefix("obs.")
        if field.path and name in inputs and name not in _OTHER_INPUTS:
            inputs[field.name] = inputs.pop(name)
    return inputs
