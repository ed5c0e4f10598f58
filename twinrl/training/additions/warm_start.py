"""Continue from a trained policy without ruining it.

New critics know nothing, and a policy that follows their gradients forgets what it knew. So the policy is held
still while they learn from its experience. Then its steps grow from nothing to their full size. A critic's
gradient with respect to the action stays mostly noise for long after that, so meanwhile a fading anchor also pulls
the policy towards what it did at the start.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import numpy as np

from twinrl.core.execution.bound_model import BoundModel
from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import POLICY, SOLE_MODEL, Network, Scalar
from twinrl.core.execution.updater import AlgorithmUpdate
from twinrl.core.heads.value_scale import VALUE_SCALE
from twinrl.core.learning.batches import Batch
from twinrl.core.learning.losses import squared_error
from twinrl.core.learning.packing import grouped, members
from twinrl.core.ops import Array, Tensor
from twinrl.core.specs.places import within
from twinrl.training.additions.addition import Addition
from twinrl.training.experience.exploration import Explorer, Moment, Run
from twinrl.training.state import TrainState

_FIRST_WEIGHTS = f"{POLICY}.start"
"""The vector that an anchored policy is pulled towards."""
_RELEASE_PER_HELD_UPDATE = 10
_ANCHOR_STRENGTH = 0.4
_SHARE_OF_RANDOM_STEPS = 0.2
_TARGET_RATE_WHILE_HELD = 0.05
"""A critic sees one step further each time that its target catches up. Under a still policy it can safely hurry."""


def only_serves_the_value(name: str) -> bool:
    """Return whether the policy's weight of this name has no say in its actions."""
    # Further inside the policy, `value` is a part of the action or a projection of attention.
    places = ("value", "policy", "distribution", "candidates", "candidate_encoder", "candidate_attention")
    outermost = next((key for key in name.split(".") if key in places), None)
    return (
        within(name, "value_tower") or name == VALUE_SCALE or (within(name, "head") and outermost == "value")
    )


class WarmStart(Addition):
    """The policy acts from the first step, and is held unless nothing else would learn meanwhile.

    Args:
        state: The run's, whose policy has the saved weights.
        critic_updates: How many updates the policy is held still for.

    Attributes:
        free: For each network that is held, in the shape of its vector: 1 for a weight that is exempt, else 0.
        is_anchored: Whether the policy is also pulled towards its first outputs, until it has been let go.
    """

    def __init__(self, state: TrainState, critic_updates: int) -> None:
        self._state = state
        shapes = members(SOLE_MODEL, state.policy.learned.shapes)
        is_policy = not state.plan.acting_head().are_q_values
        has_value = is_policy and any(map(only_serves_the_value, shapes))
        has_critics = any(isinstance(other, Network) and other.optimization for other in state.companions)
        self._held_updates = critic_updates if has_critics or has_value else 0
        self._release_updates = _RELEASE_PER_HELD_UPDATE * self._held_updates

        is_value = {name: np.full(shape, only_serves_the_value(name)) for name, shape in shapes.items()}
        self.free = {POLICY: state.policy.learned.pack(grouped(SOLE_MODEL, is_value), "float64")}
        # A scalar such as SAC's temperature steers the policy. While that cannot answer, it would run away.
        self.free |= {other.name: np.zeros(1) for other in state.companions if isinstance(other, Scalar)}

        self.is_anchored = is_policy and has_critics and critic_updates > 0
        if self.is_anchored:
            state.engine.write({_FIRST_WEIGHTS: state.engine.read([POLICY])[POLICY]})

    def is_still(self, number: int) -> bool:
        """Return whether the policy takes no step at all in the update with this number."""
        return number < self._held_updates

    def is_held(self, number: int) -> bool:
        """Return whether the policy takes less than its full step in the update with this number."""
        return number < self._held_updates + self._release_updates

    def share(self, number: int) -> float:
        """Return how much of its step a held weight takes in the update with this number."""
        return max(number - self._held_updates, 0) / self._release_updates

    def tries_another_action(self, rng: np.random.Generator) -> bool:
        """Return whether the next step should be a random one.

        A trained policy nearly always takes one action in a state, from which a critic cannot learn what others are
        worth.
        """
        return (
            self.is_anchored and self.is_still(self._state.updates) and rng.random() < _SHARE_OF_RANDOM_STEPS
        )

    def wrap_update(self, update: AlgorithmUpdate) -> AlgorithmUpdate:
        @functools.wraps(update)
        def held_update(learner: Learner, batch: Batch) -> None:
            if learner.when(self.is_held):
                learner = cast(Learner, _HeldLearner(learner, self, batch.obs))
            update(learner, batch)

        return held_update if self._held_updates else update

    def wrap_exploration(self, start: Callable[[Run], Explorer]) -> Callable[[Run], Explorer]:
        return lambda run: _TrainedExplorer(start(run._replace(is_trained=True)), self, run.rng)

    def frozen_statistics(self) -> Collection[str]:
        """New statistics would move a held policy too."""
        return [POLICY] if self.is_held(self._state.updates) else []

    def hints(self) -> list[str]:
        if not self._held_updates:
            return []
        return [
            f"Warm start: the policy is held still for {self._held_updates:,} updates while the critics learn, "
            f"and is then freed gradually over {self._release_updates:,} more."
        ]


class _HeldLearner:
    """Stands in for the learner while the policy is held. It changes two methods, and passes the rest on."""

    def __init__(self, learner: Learner, warm_start: WarmStart, obs: Tensors) -> None:
        self._learner = learner
        self._warm_start = warm_start
        self._obs = obs
        self._share = learner.value_at(warm_start.share)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def __getitem__(self, name: str) -> Any:
        return self._learner[name]

    def minimize(self, name: str, loss: Callable[[Any], Tensor], log_as: str | None = None) -> Tensors:
        """Take the learner's step, and then keep only a share of it for the weights that are held."""
        learner = self._learner
        if name not in self._warm_start.free:
            return learner.minimize(name, loss, log_as)
        if name == POLICY and self._warm_start.is_anchored:
            loss = functools.partial(self._anchored, loss)
        before = dict(learner.vectors)
        logged = learner.minimize(name, loss, log_as)
        kept = self._share + (1 - self._share) * learner.ops.asarray(self._warm_start.free[name])
        shares = {name: kept, f"{name}.fixed": self._share}  # Batch norm's statistics move the policy too.
        for vector, share in shares.items():
            if learner.vectors.get(vector) is not before.get(vector):
                learner.write({vector: before[vector] + (learner.vectors[vector] - before[vector]) * share})
        return logged

    def polyak_update(self, name: str, rate: float) -> None:
        is_still = self._learner.when(self._warm_start.is_still)
        self._learner.polyak_update(name, max(rate, _TARGET_RATE_WHILE_HELD) if is_still else rate)

    def _anchored(self, loss: Callable[[Any], Tensor], model: BoundModel) -> Tensor:
        """Return the value of `loss`, with the anchor's pull added to its gradient."""
        learner, ops = self._learner, model.ops
        value = learner.mean_loss(POLICY, loss(model))
        in_evaluation_mode = dataclasses.replace(model, noise=None)
        now = in_evaluation_mode(self._obs)["dist_inputs"]
        first = learner.bind(POLICY, _FIRST_WEIGHTS)(self._obs)["dist_inputs"]
        # As in TD3+BC, the pull is in proportion to the size of the loss.
        strength = _ANCHOR_STRENGTH * (1 - self._share) ** 2 * ops.stop_gradient(ops.abs(value))
        pull = strength * ops.mean(learner.mean(squared_error(now, first)))
        return value + (pull - ops.stop_gradient(pull))


class _TrainedExplorer(Explorer):
    """Acts with the model until learning starts, and now and then at random while the policy is still."""

    def __init__(self, explorer: Explorer, warm_start: WarmStart, rng: np.random.Generator) -> None:
        self._explorer = explorer
        self._warm_start = warm_start
        self._rng = rng

    def act(self, moment: Moment) -> tuple[list[Array], Arrays]:
        is_learning = not moment.at_random
        at_random = is_learning and self._warm_start.tries_another_action(self._rng)
        return self._explorer.act(moment._replace(at_random=at_random))

    def report(self, moment: Moment) -> dict[str, float]:
        return self._explorer.report(moment._replace(at_random=False))

    def state(self) -> dict[str, Array]:
        return self._explorer.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self._explorer.restore(state)
