"""Curiosity as an option of any algorithm."""

import numpy as np

from twinrl.core.execution.learner import Arrays, Learner
from twinrl.core.execution.runtime import Runtime
from twinrl.core.learning.curiosity import CuriosityUpdate, measure_surprise
from twinrl.core.learning.network import Network
from twinrl.core.learning.packing import grouped
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Array
from twinrl.core.specs.places import at
from twinrl.training import algorithms
from twinrl.training.actor import Actor
from twinrl.training.batches import draw_layer_noise, updates_at_once
from twinrl.training.building import build_beside, plan_features, vector_space


def build_curiosity(settings: algorithms.Curiosity, model: Runtime, seed: int) -> Network:
    main = model.plan
    with at("algorithm", "curiosity"):
        features, width = plan_features(main, main.spec.preprocessors, settings.encoder)
        hidden = [{"type": "dense", "units": n, "activation": settings.activation} for n in settings.hidden]
        output = {"type": "dense", "units": width, "init": "fan_in_uniform"}
        forward = {"encoder": {"type": "stack", "layers": [*hidden, output]}, "head": None}
        inverse = {"encoder": {"type": "stack", "layers": hidden}, "head": {"type": "policy"}}
        plans = {
            "features": features,
            "forward": Plan(forward, vector_space(width + main.actions.width), main.action_space),
            "inverse": Plan(inverse, vector_space(2 * width), main.action_space),
        }
    built = {part: build_beside(model, plan, seed, f"curiosity.{part}") for part, plan in plans.items()}
    return Network("curiosity", built, settings.optimizer, settings.max_grad_norm)


class Curiosity:
    """`actions` are the fields of the actions as they were sampled; the rest are rows of observations."""

    def __init__(
        self, settings: algorithms.Curiosity, network: Network, learner: Learner, actor: Actor
    ) -> None:
        self.settings, self.actor, self._learner = settings, actor, learner
        self._plan = network.models["features"].plan
        self._update = CuriosityUpdate(learner, network, settings.beta)

    def transitions(self, seen: Arrays, actions: Arrays, following: Arrays) -> dict[str, Array]:
        """The part of some transitions that curiosity reads."""
        names = [field.name for field in self._plan.observations.fields]
        return (
            {f"inputs/{name}": seen[name] for name in names}
            | {f"next/{name}": following[name] for name in names}
            | {
                f"action/{field.name}": field.member(actions[field.name])
                for field in self._plan.actions.fields
            }
        )

    def bonus(self, transitions: Arrays) -> Array:
        count = len(next(iter(transitions.values())))
        size = updates_at_once(count, 8, transitions)
        pieces = (
            {name: x[start : start + size] for name, x in transitions.items()}
            for start in range(0, count, size)
        )
        surprise = np.concatenate([self.actor(measure_surprise, piece)["surprise"] for piece in pieces])
        return self.settings.eta * surprise.astype(np.float64)

    def learn(self, batches: Arrays, rng: np.random.Generator, rate: float, done: int) -> dict[str, float]:
        """One step for each minibatch of transitions `[updates, rows, ...]`, after `done` earlier ones."""
        updates, rows = next(iter(batches.values())).shape[:2]
        inputs = {**batches, "coefficients": self.settings.optimizer.coefficients(rate, done, updates)}
        for group in ("inputs", "next"):
            inputs |= grouped(group, draw_layer_noise(self._plan, rng, updates, rows, self._learner.workers))
        results = self._learner.run(self._update, inputs, self.actor.vectors)
        self.actor.refresh(results)
        return {
            f"curiosity_{name}": float(results[name].mean())
            for name in ("forward_loss", "inverse_loss", "grad_norm")
        }
