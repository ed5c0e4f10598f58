"""The intrinsic curiosity module (Pathak et al., 2017), which any algorithm can add to its rewards.

It has three models. `features` encodes an observation. `forward` predicts the next features from the features
and the action, and its error is the bonus. `inverse` predicts the action from both sets of features, which makes
the features hold only what the agent can affect.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from twinrl.core.execution.bound_model import BoundModel
from twinrl.core.execution.engine import Tensors
from twinrl.core.execution.host_inputs import ValueOf
from twinrl.core.execution.learner import Learner
from twinrl.core.execution.workers import Workers
from twinrl.core.heads.critics import action_encoder
from twinrl.core.learning.losses import squared_error, weighted_mean
from twinrl.core.learning.packing import grouped, members
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array, Tensor
from twinrl.core.spaces.tree import Space
from twinrl.core.specs.places import at
from twinrl.training.additions.addition import Addition, Experience, Transitions
from twinrl.training.additions.peaks import Peaks
from twinrl.training.algorithm import Algorithm, CuriosityConfig
from twinrl.training.default_model import for_each_box, unit_gaussian
from twinrl.training.experience.minibatches import updates_at_once
from twinrl.training.networks import CURIOSITY, PlannedNetwork, optimization_of, plan_network
from twinrl.training.state import TrainState

Models = Mapping[str, BoundModel]
_REPORTED = ("curiosity_forward_loss", "curiosity_inverse_loss", "curiosity_grad_norm")
_WORKING_ROWS_PER_ROW = 8
"""A generous guess of the memory that one transition takes on its way through the models, in its own size."""


def plan_curiosity(config: CuriosityConfig, main: Plan) -> dict[str, PlannedNetwork]:
    """Return the network of the three models, by its name. They see no privileged part of what `main` reads."""
    with at("algorithm", "curiosity"):
        preprocessors = main.forward_pass.less_privileged(main.spec.preprocessors)
        encoder = {"preprocessors": preprocessors, "encoder": config.encoder, "head": None}
        features = plan_network(main, encoder, main.encoded.space)
        width = features.feature_size
        hidden = [
            {"type": "twinrl.dense", "units": units, "activation": config.activation}
            for units in config.hidden
        ]
        output = {"type": "twinrl.dense", "units": width, "init": "fan_in_uniform"}
        forward = {"encoder": {"type": "twinrl.stack", "layers": [*hidden, output]}, "head": None}
        head = {"type": "twinrl.policy", "distribution": for_each_box(main.action_space, unit_gaussian)}
        inverse = {"encoder": {"type": "twinrl.stack", "layers": hidden}, "head": head}
        plans = {
            "features": features,
            "forward": Plan(forward, _vector_space(width + main.actions.width), main.action_space),
            "inverse": Plan(inverse, _vector_space(2 * width), main.action_space),
        }
    return {CURIOSITY: PlannedNetwork(optimization_of(config), plans, seed_prefix=f"{CURIOSITY}.")}


def _vector_space(width: int) -> Space:
    return spaces.Box(-np.inf, np.inf, (width,), np.float32)


def update(config: CuriosityConfig, learner: Learner, batch: Transitions) -> None:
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

    learner.minimize(CURIOSITY, loss)


def _surprise(models: Models, features: Tensor, action: Any, next_features: Tensor) -> Tensor:
    """Return the forward model's error `[B]`: half the squared distance of its prediction from `next_features`."""
    forward = models["forward"]
    ops = forward.ops
    predicted = forward({"obs": ops.concat([features, action_encoder(forward.plan.actions)(ops, action)])})[
        "features"
    ]
    return 0.5 * ops.sum(squared_error(predicted, next_features), -1)


def _measure_surprise(models: Models, inputs: Tensors) -> Tensors:
    layout = models["forward"].plan.actions
    action = layout.nest([inputs[f"action/{field.name}"] for field in layout.fields])
    features = models["features"](members("obs", inputs))["features"]
    next_features = models["features"](members("next_obs", inputs))["features"]
    return {"surprise": _surprise(models, features, action, next_features)}


class Curiosity(Addition):
    """Adds the bonus to each reward as it is collected, and learns whenever the algorithm does.

    Args:
        algorithm: The run's, which has a `curiosity`.
        state: The run's, which holds the network of `plan_curiosity`.
        rows: How many environments this worker has.
        act_on: As for an `Actor`.
        workers: The processes that train together.
    """

    reads_next_obs = True

    def __init__(
        self, algorithm: Algorithm, state: TrainState, rows: int, act_on: str, workers: Workers
    ) -> None:
        config = algorithm.curiosity
        assert config is not None
        self._eta = config.eta
        self._workers = workers
        self._rewards = Peaks() if algorithm.normalize_rewards == "auto" else None
        """In a run with units of its own, the bonus is measured against the largest of these."""
        self._actor = state.actor(CURIOSITY, rows, act_on)
        self._updater = state.updater(functools.partial(update, config), self._actor.vector_names)
        self._observations = self._actor.network.models["features"].plan.observations.fields
        self._actions = state.plan.actions.fields

    def collect(self, experience: Experience) -> Experience:
        bonus = self._bonus(self._as_read(experience.transitions)).reshape(experience.rewards.shape)
        bonus *= experience.taken
        metrics = {**experience.metrics, "curiosity_bonus": bonus}
        unit = change_of_units = 1.0
        if self._rewards is not None:
            had_reward = self._rewards.height() > 0
            self._rewards.add(np.abs(self._workers.join_rows(experience.rewards, axis=-1)).ravel())
            if experience.at_goal is not None:
                self._rewards.add(np.abs(experience.at_goal.rewards))
            unit = self._rewards.height() or 1.0
            change_of_units = 1.0 if had_reward else unit  # Until now, all that was stored was the bonus.
        rewards = experience.rewards + unit * bonus
        return experience._replace(rewards=rewards, metrics=metrics, change_of_units=change_of_units)

    def state(self) -> dict[str, Any]:
        return {} if self._rewards is None else {"rewards": self._rewards.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._rewards is not None:
            self._rewards.restore(state["rewards"])

    def learn(
        self, draw: Callable[[], Transitions], rng: np.random.Generator, value_of: ValueOf
    ) -> dict[str, float]:
        metrics, vectors = self._updater.run(self._as_read(draw()), rng, value_of)
        self._actor.refresh(vectors)
        return {name: float(metrics[name].mean()) for name in _REPORTED}

    def _as_read(self, given: Transitions) -> Transitions:
        """Return only the observations that the models read, and the actions as the environment got them."""
        return given._replace(
            obs={field.name: given.obs[field.name] for field in self._observations},
            action={field.name: field.clip_to_space(given.action[field.name]) for field in self._actions},
            next_obs={field.name: given.next_obs[field.name] for field in self._observations},
        )

    def _bonus(self, transitions: Transitions) -> Array:
        """Return the bonus `[N]` for each of `N` transitions."""
        inputs = grouped("obs", transitions.obs) | grouped("action", transitions.action)
        inputs |= grouped("next_obs", transitions.next_obs)
        count = len(next(iter(inputs.values())))
        size = updates_at_once(count, _WORKING_ROWS_PER_ROW, inputs.values())
        surprises = []
        for start in range(0, count, size):
            chunk = {name: x[start : start + size] for name, x in inputs.items()}
            surprises.append(self._actor(_measure_surprise, chunk)["surprise"])
        return self._eta * np.concatenate(surprises).astype(np.float64)
