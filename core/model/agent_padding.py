"""Keep the padding of several agents' actions out of all that a model computes."""

import numpy as np
from gymnasium import spaces

from twinrl.core.errors import SpecError
from twinrl.core.graph.actions import Actions
from twinrl.core.graph.distribution import DISTRIBUTIONS
from twinrl.core.ops import Array, Ops, Tensor
from twinrl.core.spaces import tree
from twinrl.core.spaces.agents import AGENT, Agents
from twinrl.core.spaces.field import Field, constant

AGENT_INPUT = tree.dotted("obs", (AGENT,))


class ActionPadding:
    """A choice that an agent lacks is masked. So is a `Box`'s component: its first parameter becomes `ops.lowest`.

    Each method takes `agent`, the index of each row's agent.

    Args:
        agents: Those that share the model.
        head: The model's. None if it does not act.
    """

    def __init__(self, agents: Agents, head: Actions | None) -> None:
        self._allowed = None if agents.allowed.all() else agents.allowed
        boxes = [field for field in agents.actions.fields if isinstance(field.space, spaces.Box)]
        by_path = {field.path: agents.own_components(field) for field in boxes}
        self._components = {path: has for path, has in by_path.items() if not has.all()}
        self._scores: Array | None = None
        if head is None:
            return
        if self._allowed is not None and head.mask.size != self._allowed.shape[1]:
            raise SpecError(
                "the agents have different choices, so the distribution must take a mask for all."
            )
        if self._components:
            self._scores = self._own_scores(head, len(agents.names))
            head.factors.padded = set(self._components)

    def _own_scores(self, head: Actions, agents: int) -> Array:
        """Return booleans `[agents, scores]`: false for the first parameter of each component that an agent lacks."""
        columns = []
        for factor in head.factors.factors:
            blocks = [np.ones((agents, block.size), bool) for block in factor.blocks]
            if any(tree.is_inside(path, factor.path) for path in self._components):
                if not (factor.cls.per_leaf and DISTRIBUTIONS.is_builtin(factor.cls)):
                    raise SpecError(
                        f"the agents' actions differ in size, and {factor.cls.__name__} cannot leave the padding "
                        "out. Use a gaussian, a squashed_gaussian, a beta or a deterministic distribution."
                    )
                blocks[0] = self._components[factor.path].reshape(agents, -1)
            columns += blocks
        return np.hstack(columns)

    def mask(self, ops: Ops, agent: Tensor) -> Tensor | None:
        """Return booleans `[N, flags]`: each row's own choices. None if all agents have all."""
        return None if self._allowed is None else _rows_of(ops, self._allowed, agent)

    def masked_scores(self, ops: Ops, agent: Tensor, scores: Tensor) -> Tensor:
        """Return a policy's `scores [N, size]` with the components masked that each row's agent lacks."""
        if self._scores is None:
            return scores
        return ops.where(_rows_of(ops, self._scores, agent), ops.cast(scores), ops.lowest)

    def cleared(self, ops: Ops, agent: Tensor, field: Field, action: Tensor) -> Tensor:
        """Return one field of actions `[..., *field.shape]`, with a constant where it is padding."""
        if field.path not in self._components:
            return action
        has = _rows_of(ops, self._components[field.path], agent)
        return ops.where(has, ops.cast(action), constant(ops, field.filler))


def _rows_of(ops: Ops, table: Array, agent: Tensor) -> Tensor:
    """Return each agent's row of the booleans `table [agents, ...]`. An unknown index is refused elsewhere."""
    index = ops.cast(ops.clip(ops.cast(agent), 0, len(table) - 1), "int")
    rows = ops.take(ops.asarray(table.astype(np.float64)), ops.reshape(index, (-1,)))
    return ops.reshape(rows, (*ops.shape(agent), *table.shape[1:])) > 0
