"""Minibatches of a log's transitions, as `QUpdate` takes them."""

from typing import Any

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.execution.workers import Workers
from twinrl.core.learning.packing import grouped
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.logs.log import Log
from twinrl.offline.config import OfflineConfig
from twinrl.offline.observations import LogObservations
from twinrl.records.log_schema import LogSchema


class Batches:
    """Each update's batch depends only on the seed and its number, and so not on resuming or on workers."""

    def __init__(
        self, log: Log, schema: LogSchema, plan: Plan, config: OfflineConfig, workers: Workers
    ) -> None:
        self._log, self._plan, self._config = log, plan, config
        self._share = workers.share(config.batch_size, "batch_size")
        self._observations = LogObservations(log, schema)
        decisions = log.decisions
        # A real end reads its own state in place of a next one, and discounts that to nothing.
        self._next = np.where(decisions.terminal, decisions.state, decisions.next_state)
        self._discount = np.where(decisions.terminal, 0.0, config.gamma**decisions.time_diff)
        known = self._next >= 0
        if config.target == "sarsa":
            known &= log.choices.taken[self._next] >= 0
        self._usable = np.flatnonzero(known)
        self.unusable = len(known) - len(self._usable)
        """How many decisions have no target, since their episode is cut off before what follows them."""
        if not len(self._usable):
            raise InputError(
                f"{log.name}: every episode is cut off at its first decision, so none has a target."
            )

    def draw(self, first: int, count: int) -> dict[str, Array]:
        """This worker's share of the updates from `first` on: each array is `[count, rows, ...]`."""
        config, decisions, choices = self._config, self._log.decisions, self._log.choices
        steps = np.arange(first, first + count)
        drawn = [self._draw_one(int(step)) for step in steps]
        rows = np.stack([rows for rows, _ in drawn])
        states, following, sarsa = decisions.state[rows], self._next[rows], config.target == "sarsa"
        inputs = self.inputs(states, True)
        inputs |= {
            f"noise.{name}": np.stack([noise[name] for _, noise in drawn]) for name in self._plan.noise
        }
        burning = steps < config.reward_burnin
        batch = {
            "action": choices.taken[states].astype(np.int64),
            "reward": decisions.reward[rows] * config.reward_scale,
            "discount": self._discount[rows] * ~burning[:, None],
            "target_rate": np.where(burning, 1.0, config.target_update_rate),
        }
        if sarsa:
            batch["next_action"] = choices.taken[following].astype(np.int64)
        return batch | grouped("inputs", inputs) | grouped("next", self.inputs(following, sarsa))

    def _draw_one(self, step: int) -> tuple[Array, dict[str, Array]]:
        rng, size = np.random.default_rng([self._config.seed, step]), self._config.batch_size
        share = self._share
        rows = self._usable[rng.integers(len(self._usable), size=size)[share]]
        noise = self._plan.draw_noise(rng, size)
        return rows, {name: x[share] if self._plan.noise[name].per_row else x for name, x in noise.items()}

    def observations(self, states: Array, with_taken: bool) -> dict[str, Any]:
        """Return the observations of `states` `[count, rows]`, by the name of the model's input."""
        layout = self._plan.observations
        arrays = layout.flatten(self._observations(states, with_taken), 2)
        return {field.name: array for field, array in zip(layout.fields, arrays, strict=True)}

    def inputs(self, states: Array, with_taken: bool) -> dict[str, Any]:
        """Return `observations`, and the action masks if the log has them."""
        inputs, masks = self.observations(states, with_taken), self._log.choices.masks
        return inputs if masks is None else inputs | {"action_mask": masks[states]}
