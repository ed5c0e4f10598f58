"""The places at which a trainer lets an addition stand between it and the algorithm."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.host_inputs import ValueOf
from twinrl.core.execution.updater import AlgorithmUpdate
from twinrl.core.execution.workers import Workers
from twinrl.core.ops import Array, Tensor
from twinrl.envs.goals import Outcome
from twinrl.training.experience.exploration import Explorer, Run


class Transitions(NamedTuple):
    """Single steps, with no memory and no reward. It is also a batch, which an update can learn from."""

    obs: Tensors
    action: Any
    next_obs: Tensors
    weight: Tensor | None = None


class Experience(NamedTuple):
    """What this worker has just collected, `[steps, envs]`."""

    transitions: Transitions
    """As flat rows, with the actions as they were sampled."""
    rewards: Array
    ends: Array
    """True where an episode ended, for any reason."""
    terminated: Array
    """True where that was a real end."""
    taken: Array
    """False where a vector environment only reset, or where an agent waits."""
    metrics: Arrays
    """Shaped as `rewards`. The run reports the mean of each over the steps that were taken."""
    change_of_units: float = 1.0
    """What all earlier rewards must be multiplied by, to be in the units of these."""
    at_goal: Outcome | None = None
    """With hindsight, what some of the steps would have earned at their goal. No real step may ever earn that.
    Unlike the rest, it is of all workers."""

    def of_all(self, workers: Workers) -> tuple[Array, Array, Array, Array]:
        """Return the `rewards`, `ends`, `terminated` and `taken` of every worker's environments."""
        own = (self.rewards, self.ends, self.terminated, self.taken)
        if workers.size == 1:
            return own
        rewards, ends, terminated, taken = workers.join_rows(np.array(own, np.float64), axis=-1)
        return rewards, ends > 0, terminated > 0, taken > 0


class Addition:
    """By default each method changes nothing. A trainer calls it on each of the run's additions, in turn."""

    reads_next_obs = False
    """Whether a rollout must give the `next_obs` of its transitions."""

    def wrap_update(self, update: AlgorithmUpdate) -> AlgorithmUpdate:
        """Return the update to compile in place of the algorithm's."""
        return update

    def wrap_exploration(self, start: Callable[[Run], Explorer]) -> Callable[[Run], Explorer]:
        """Return what makes the algorithm's explorer, in place of its `Exploration.start`."""
        return start

    def collect(self, experience: Experience) -> Experience:
        """Return fresh experience as it is to be stored."""
        return experience

    def before_learning(self) -> float:
        """Get ready for some updates. Return the factor by which that has changed the model's values."""
        return 1.0

    def scale(self, rewards: Array) -> Array:
        """Return stored rewards, of any shape, as an update is to get them."""
        return rewards

    def learn(
        self, draw: Callable[[], Transitions], rng: np.random.Generator, value_of: ValueOf
    ) -> dict[str, float]:
        """Train the addition's own network after some of the algorithm's updates, and return its metrics.

        Args:
            draw: Gives one minibatch for each of those updates, `[updates, rows, ...]`.
            rng: Draws the noise.
            value_of: Gives a schedule's present value.
        """
        return {}

    def frozen_statistics(self) -> Collection[str]:
        """Return the networks whose preprocessors must not learn from observations now."""
        return ()

    def hints(self) -> list[str]:
        """Return what a new run tells the user."""
        return []

    def state(self) -> dict[str, Any]:
        """Return entries for a checkpoint, under names that no other addition uses."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take up its own entries from the `state` of all additions."""
