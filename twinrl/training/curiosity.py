"""The intrinsic curiosity module (Pathak et al., 2017), which any algorithm can add to its rewards.

It has three models. `features` encodes an observation. `forward` predicts the next features from the features
and the action, and its error is the bonus. `inverse` predicts the action from both sets of features, which makes
the features hold only what the agent can affect.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinrl.core.execution.engine import Arrays, Tensors
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.network import BoundModel, Network
from twinrl.core.execution.updater import Updater
from twinrl.core.learning.losses import squared_error, weighted_mean
from twinrl.core.learning.packing import grouped, members
from twinrl.core.learning.schedules import Schedule
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Tensor
from twinrl.core.specs.places import at
from twinrl.training.actor import Actor
from twinrl.training.algorithm import CuriosityConfig
from twinrl.training.chunking import updates_at_once
from twinrl.training.side_models import plan_features, vector_space

NETWORK = "curiosity"
Models = Mapping[str, BoundModel]
_REPORTED = ("curiosity_forward_loss", "curiosity_inverse_loss", "curiosity_grad_norm")
_WORKING_ROWS_PER_ROW = 8
"""A generous guess of the memory that one transition takes on its way through the models, in its own size."""


class CuriosityBatch(NamedTuple):
    """Transitions of one step."""

    obs: Tensors
    action: Any
    next_obs: Tensors
    weight: Tensor | None = None

    def map(self, function: Callable[[Array], Array]) -> "CuriosityBatch":
        """Return the transitions with `function` applied to each array."""
        return CuriosityBatch(*({name: function(x) for name, x in part.items()} for part in self[:3]))


def plans(config: CuriosityConfig, main: Plan) -> dict[str, Plan]:
    """Return the plans of the three models, for the model that acts."""
    with at("algorithm", "curiosity"):
        features = plan_features(main, main.spec.preprocessors, config.encoder, for_critic=False)
        width = features.feature_size
        hidden = [
            {"type": "dense", "units": units, "activation": config.activation} for units in config.hidden
        ]
        output = {"type": "dense", "units": width, "init": "fan_in_uniform"}
        forward = {"encoder": {"type": "stack", "layers": [*hidden, output]}, "head": None}
        inverse = {"encoder": {"type": "stack", "layers": hidden}, "head": {"type": "policy"}}
        return {
            "features": features,
            "forward": Plan(forward, vector_space(width + main.actions.width), main.action_space),
            "inverse": Plan(inverse, vector_space(2 * width), main.action_space),
        }


def update(config: CuriosityConfig, learner: Learner, batch: CuriosityBatch) -> None:
    """Take one step of all three models, on the paper's equation 7."""
    ops = learner.ops

    def loss(models: Models) -> Tensor:
        features = models["features"](batch.obs)["features"]
        next_features = models["features"](batch.next_obs)["features"]
        forward_loss = weighted_mean(
            ops, _surprise(models, features, batch.action, next_features), batch.weight
        )

        guess = models["inverse"].distribution(
            models["inverse"]({"obs": ops.concat([features, next_features])})
        )
        inverse_loss = weighted_mean(ops, -guess.log_prob(batch.action), batch.weight)

        learner.log(curiosity_forward_loss=forward_loss, curiosity_inverse_loss=inverse_loss)
        return (1 - config.beta) * inverse_loss + config.beta * forward_loss

    learner.minimize(NETWORK, loss)


def _surprise(models: Models, features: Tensor, action: Any, next_features: Tensor) -> Tensor:
    """Return the forward model's error `[B]`: half the squared distance of its prediction from `next_features`."""
    forward = models["forward"]
    ops = forward.ops
    predicted = forward({"obs": ops.concat([features, forward.plan.actions.encode(ops, action)])})["features"]
    return 0.5 * ops.sum(squared_error(predicted, next_features), -1)


def _measure_surprise(models: Models, inputs: Tensors) -> Tensors:
    layout = models["forward"].plan.actions
    action = layout.nest([inputs[f"action/{field.name}"] for field in layout.fields])
    features = models["features"](members("obs", inputs))["features"]
    next_features = models["features"](members("next_obs", inputs))["features"]
    return {"surprise": _surprise(models, features, action, next_features)}


class Curiosity:
    """Gives the bonus with `actor`, and learns with `updater`, whose update is `update`."""

    def __init__(self, config: CuriosityConfig, network: Network, actor: Actor, updater: Updater) -> None:
        self.actor = actor
        self._eta = config.eta
        self._plan = network.models["features"].plan
        self._updater = updater

    def transitions(self, obs: Arrays, action: Arrays, next_obs: Arrays) -> CuriosityBatch:
        """Return the part of some transitions that curiosity reads. `action` holds the fields as they were sampled."""
        names = [field.name for field in self._plan.observations.fields]
        return CuriosityBatch(
            obs={name: obs[name] for name in names},
            action={
                field.name: field.clip_to_space(action[field.name]) for field in self._plan.actions.fields
            },
            next_obs={name: next_obs[name] for name in names},
        )

    def bonus(self, transitions: CuriosityBatch) -> Array:
        """Return the bonus `[N]` for each of `N` transitions."""
        inputs = grouped("obs", transitions.obs) | grouped("action", transitions.action)
        inputs |= grouped("next_obs", transitions.next_obs)
        count = len(next(iter(inputs.values())))
        size = updates_at_once(count, _WORKING_ROWS_PER_ROW, inputs.values())
        surprises = []
        for start in range(0, count, size):
            chunk = {name: x[start : start + size] for name, x in inputs.items()}
            surprises.append(self.actor(_measure_surprise, chunk)["surprise"])
        return self._eta * np.concatenate(surprises).astype(np.float64)

    def learn(
        self, batches: CuriosityBatch, rng: np.random.Generator, value_of: Callable[[Schedule], float]
    ) -> dict[str, float]:
        """Take one step for each minibatch of `batches [updates, rows, ...]`. Return the metrics."""
        metrics, vectors = self._updater.run(batches, rng, value_of)
        self.actor.refresh(vectors)
        return {name: float(metrics[name].mean()) for name in _REPORTED}
